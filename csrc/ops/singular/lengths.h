// A length n = |d| has the slope 0 at the origin, and so would lose the second derivative of a smooth f(n). The
// gradient f'(n) d / n tends to f''(0) d there.
#pragma once

#include <torch/csrc/autograd/edge.h>

#include "ops/core/derivative.h"
#include "ops/singular/watch.h"

namespace gradops::ops::singular {

// For the root of a squared length, whose `gradient` in that square tends to f''(0) / 2 at the live entries.
Tensor with_limit_at_origin(Tensor gradient, const Tensor& grad, const Tensor& lengths, const Tensors& witnesses);

// From f''(0) at each length, and a change of each operand, to the change of each one's gradient.
using TimesCurvature = std::function<Tensors(const Tensor& curvatures, const Tensors& changes)>;

// That of a length of the operands themselves, entry by entry.
Tensors times_entries(const Tensor& curvatures, const Tensors& changes);

// 1 where a length is 0 and gets a live gradient of 0, and else 0.
Tensor live_origins(const Tensor& lengths, const Tensor& grad, const Tensors& witnesses);

// The same gradients, whose derivatives are NaN for a change that leaves one of those origins.
Tensors loud_at(const Tensor& origins, Tensors gradients, const Context& context,
                const TimesCurvature& times_curvature);
// For the squared length behind the edge: makes its squares loud at those origins, later in this backward pass.
void tell_squares(const torch::autograd::Edge& edge, const Tensor& origins);

// After a call of a rule. A power above 2 of a loud length hands back no witnesses, since the curvature 0 is right.
void note_power(Watch& watch, const pointwise::Rule& rule, Arguments arguments);
// The `rescued` tensor is the same power as the `written` one.
void keep_power(const Tensor& rescued, const Tensor& written);

// For the `gradients` that a backward pass has computed from `grad`. Their values stay. Only an ordinary backward pass
// on the CPU can find that limit. Given a context with witnesses, it is loud instead.
Tensors with_curvature_at_origin(Tensors gradients, const Tensor& grad, const Context& context,
                                 c10::function_ref<Tensor()> lengths, TimesCurvature times_curvature);

}  // namespace gradops::ops::singular
