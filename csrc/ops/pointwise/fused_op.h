// The ops that run a formula in one pass over memory. `_fused_3_to_2` takes three tensors and a text, and gives two.
#pragma once

#include <torch/library.h>

#include "ops/pointwise/formula.h"

namespace gradops::ops::pointwise {

void define_fused_ops(torch::Library& library);

// The derivatives of a call that computes `formula` of `inputs`. An input may be a Python number.
Tensors formula_gradients(const Formula& formula, Arguments inputs, const Tensors& grads, int wanted,
                          const Tensor* reusable_grad);
Tensors formula_tangents(const Formula& formula, Arguments inputs, const Tensors& tangents, const Tensors& outputs);

}  // namespace gradops::ops::pointwise
