// The derivatives of a call that computes a graph. Each is one call of another graph.
#pragma once

#include "ops/pointwise/graph_op.h"

namespace gradops::ops::pointwise {

Derivative derivative_of_graph(const graph::Graph& graph);

// Each gradient is summed to the shape of its input, or to the one that `shape_of` gives.
Tensors graph_gradients(const GraphOp& op, Arguments inputs, const Tensors& grads, const BitMask& wanted,
                        const Tensor* reusable_grad, decltype(Context::shape_of) shape_of = {},
                        const Liveness* liveness = nullptr);
Tensors graph_tangents(const GraphOp& op, Arguments inputs, const Tensors& tangents);

}  // namespace gradops::ops::pointwise
