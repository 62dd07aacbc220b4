// A backward pass that sums the gradients of broadcast operands as it goes, so that they never have the output's size.
#pragma once

#include <torch/library.h>

#include "ops/pointwise/rule_op.h"

namespace gradops::ops::pointwise {

void define_summed_gradients(torch::Library& library);

// Whether the op can take these arguments of a backward pass. It has no derivative.
bool can_sum(const RuleOp& backward, Arguments arguments);

// The pass's gradients, of which the k-th is summed to shapes[k]. One that is not summed may be written over
// `reusable_grad`.
Tensors summed_gradients(const RuleOp& backward, Arguments arguments, c10::ArrayRef<c10::IntArrayRef> shapes,
                         const Tensor* reusable_grad = nullptr);

}  // namespace gradops::ops::pointwise
