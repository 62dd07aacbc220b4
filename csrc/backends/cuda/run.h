#pragma once

#include "backends/backend.h"

namespace gradops::backends::cuda {

#ifdef GRADOPS_CUDA
constexpr bool kBuilt = true;
#else
constexpr bool kBuilt = false;
#endif

// Launches a plan on PyTorch's current stream of a device, and does not wait for it.
void run(const PointwisePlan& plan, int device);
void run(const MatrixPlan& plan, int device);
void run(const RowPlan& plan, int device);
void run(const PairPlan& plan, int device);
void run(const RepeatPlan& plan, int device);

}  // namespace gradops::backends::cuda
