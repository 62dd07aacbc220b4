// A length n = |d| has the slope 0 at the origin, and so would lose the second derivative of a smooth f(n). The
// gradient f'(n) d / n tends to f''(0) d there.
#pragma once

#include "ops/core/derivative.h"

namespace gradops::ops::singular {

// For the root of a squared length, whose `gradient` in that square tends to f''(0) / 2 at the live entries.
Tensor with_limit_at_origin(Tensor gradient, const Tensor& grad, const Tensor& lengths, const Tensors& witnesses);

// From f''(0) at each length, and a change of each operand, to the change of each one's gradient.
using TimesCurvature = std::function<Tensors(const Tensor& curvatures, const Tensors& changes)>;

// For the `gradients` that a backward pass has computed from `grad`. Their values stay. Only an ordinary backward pass
// on the CPU can find that limit.
Tensors with_curvature_at_origin(Tensors gradients, const Tensor& grad, const Context& context,
                                 c10::function_ref<Tensor()> lengths, TimesCurvature times_curvature);

}  // namespace gradops::ops::singular
