#pragma once

#include "backends/backend.h"
#include "backends/cpu/magnitudes.h"

namespace gradops::backends::cpu {

// Runs a plan on PyTorch's thread pool.
void run(const PointwisePlan& plan);
void run(const MatrixPlan& plan);
void run(const RowPlan& plan);
void run(const PairPlan& plan);

FindMagnitude has_magnitude;

}  // namespace gradops::backends::cpu
