// The derivatives of a rule's ops. All orders follow from its `slope` and its `curvature`.
#pragma once

#include "ops/core/derivative.h"
#include "rules/evaluate.h"

namespace gradops::ops::pointwise {

Derivative derivative_of_value(const rules::Info& info);
// For the value of a rule that has `slope_from_output`.
Derivative derivative_from_output();
// A backward op gives grad * slope.
Derivative derivative_of_backward(const rules::Info& info, rules::GradMask grad_mask);

}  // namespace gradops::ops::pointwise
