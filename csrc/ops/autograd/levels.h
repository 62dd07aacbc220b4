// How often a tensor is being differentiated.
#pragma once

#include "ops/core/op.h"

namespace gradops::ops::inline autograd {

// A mask. Its lowest bit is set if a vmap has batched x. Then come two bits for autograd and two for each torch.func
// transform: one set if x needs a gradient, both if it has a tangent. It takes an op to see through torch.func's
// wrappers: its autograd kernel runs once per level.
constexpr int64_t kIsBatched = 1;
int64_t levels_of(const Tensor& x);

}  // namespace gradops::ops::inline autograd
