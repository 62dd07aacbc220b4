#pragma once

#include "linalg/batch_plan.h"
#include "plan.h"
#include "reduce/row_plan.h"

namespace gradops::cuda {

#ifdef GRADOPS_CUDA
constexpr bool kBuilt = true;
#else
constexpr bool kBuilt = false;
#endif

// Launches a plan on PyTorch's current stream of a device, and does not wait for it.
void run(const Plan& plan, KernelId id, int device);
void run(const linalg::Plan& plan, int device);
void run(const reduce::Plan& plan, int device);

}  // namespace gradops::cuda
