// Gradients for which the zero rule holds only at some entries. ops/singular/watch.h has the words.
#pragma once

#include "ops/pointwise/graph_op.h"

namespace gradops::ops::pointwise {

// Runs a graph that is linear in its first input, a gradient. Where that is 0 but live, it multiplies as IEEE does.
Tensors run_with_liveness(const GraphOp& op, Stack inputs, const Liveness& liveness, const Tensor* reusable_grad);

// `number` where a witness is not 0, and 0 elsewhere, in the shape of `like`.
Tensor where_live(const Tensors& witnesses, double number, const Tensor& like, at::ScalarType type);

}  // namespace gradops::ops::pointwise
