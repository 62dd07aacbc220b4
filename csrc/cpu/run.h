#pragma once

#include "linalg/batch_plan.h"
#include "plan.h"
#include "reduce/row_plan.h"

namespace gradops::cpu {

// Runs a plan on PyTorch's thread pool.
void run(const Plan& plan, KernelId id);
void run(const linalg::Plan& plan);
void run(const reduce::Plan& plan);

}  // namespace gradops::cpu
