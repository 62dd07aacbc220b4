// The derivatives of a rule's ops. All orders follow from its `slope` and its `curvature`.
#pragma once

#include "ops/pointwise/rule_op.h"

namespace gradops::ops::pointwise {

Derivative derivative_of_value(const rules::Info& info);
// For the value of a rule that has `slope_from_output`.
Derivative derivative_from_output();
// A backward op gives grad * slope.
Derivative derivative_of_backward(const rules::Info& info, rules::GradMask grad_mask);

// The gradients of the operands in `whole` and in `summed`, of an op of several tensors. The latter are summed to their
// shapes on the way, and so never have the output's size. `arguments` are those of the backward op.
Tensors summed_gradients(const RuleOp& op, const Stack& arguments, int whole, int summed,
                         decltype(Context::shape_of) shape_of, const Tensor* reusable_grad = nullptr);

}  // namespace gradops::ops::pointwise
