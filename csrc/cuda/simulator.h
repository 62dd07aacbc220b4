#pragma once

#include "linalg/batch_plan.h"
#include "plan.h"
#include "reduce/row_plan.h"

namespace gradops::cuda {

// Runs a plan on host memory with the CUDA kernels' own code, thread by thread.
void simulate(const Plan& plan, KernelId id);
void simulate(const linalg::Plan& plan);
void simulate(const reduce::Plan& plan);

}  // namespace gradops::cuda
