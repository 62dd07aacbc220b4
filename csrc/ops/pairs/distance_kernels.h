// Runs the kernels on pairs of points. Pairs that are far apart use a matmul instead, where that is faster.
#pragma once

#include "ops/core/call.h"

namespace gradops::ops::pairs {

// Each takes the operands of the op of that name in distances.cpp.
Tensors compute_distances(const Call& call);
Tensors compute_gradients(const Call& call);
Tensors compute_products(const Call& call);

}  // namespace gradops::ops::pairs
