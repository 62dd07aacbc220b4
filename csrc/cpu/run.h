#pragma once

#include "plan.h"

namespace gradops::cpu {

// Runs a plan on PyTorch's thread pool.
void run(const Plan& plan, KernelId id);

}  // namespace gradops::cpu
