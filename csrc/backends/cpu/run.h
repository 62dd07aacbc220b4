#pragma once

#include "backends/backend.h"
#include "backends/cpu/magnitudes.h"
#include "backends/cpu/products.h"

namespace gradops::backends::cpu {

// Runs a plan on PyTorch's thread pool.
void run(const PointwisePlan& plan);
void run(const MatrixPlan& plan);
void run(const RowPlan& plan);
void run(const PairPlan& plan);
void run(const LoopPlan& plan);
// For a batch of products like `first`, whose a and b lie so many elements apart. c is contiguous.
template <class T> void run(const Product<T>& first, int64_t batch, int64_t a_step, int64_t b_step);
// Whether the lanes of one time are work enough, so that a step is best not split into stages. Reads no program.
bool takes_whole_steps(const LoopPlan& plan);

// Whether a GPU's simulator takes the plans. A loop then needs a RepeatPlan.
bool is_simulating();
void run(const RepeatPlan& plan);

FindMagnitude has_magnitude;
ListMagnitudes list_magnitudes;

}  // namespace gradops::backends::cpu
