// An exact slope is wrong for later code that divides by 1 - y: that code sees the rounded y, and only a slope from the
// same rounded y cancels the error. So a saturating op takes its exact slope only if no op with a pole follows it.
#pragma once

#include "ops/singular/node_kinds.h"

namespace gradops::ops::singular {

// The op that takes the same slope from its rounded output, as torch does. Null unless `op` saturates.
const KernelOp* from_output_of(const KernelOp& op);

// Tells of a new node that may have a pole. A backward pass lists all its nodes but the roots, such as a loss.
void note_pole(const Node& node);

// Whether the gradient of the running node has passed such a node. False outside a backward pass.
bool follows_pole();

// The gradient of a saturating op, by the slope that is safe. `may_be_exact` is false if a pole follows in an outer
// backward pass.
Tensors safe_gradient(const Derivative& exact, const Tensors& grads, const Context& context, bool may_be_exact);

}  // namespace gradops::ops::singular
