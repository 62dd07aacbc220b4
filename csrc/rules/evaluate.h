// What a kernel does to one number: the same code on every back end.
#pragma once

#include <type_traits>

#include "rule.h"

namespace gradops::rules {

// A backward pass is the set of operands whose gradients it computes.
enum Pass : int { kForward = 0, kBackwardX = 1, kBackwardY = 2, kBackwardXY = 3, kBackwardZ = 4 };
constexpr int kPasses = 1 << kMostOperands, kMostInputs = 1 + kMostOperands, kMostOutputs = kMostOperands;

template <class Rule> constexpr int kOperands = Rule::info.operand_count();
template <class Rule> constexpr int kParameters = Rule::info.parameter_count();
template <class Rule> constexpr bool kHasWideParameter = Rule::info.wide_parameter;
template <class Rule> constexpr bool kIsAlgebraic = Rule::info.algebraic;
template <class Rule> constexpr bool kSelects = Rule::info.selects;
template <class Rule> constexpr bool kHasInteger = requires { Rule::integer(0, 0); };
template <class Rule> constexpr bool kStandsAlone = requires { Rule::stands_alone; };
// The inputs are the incoming gradient, in a backward pass, and then the operands.
template <class Rule, Pass kPass> constexpr int kInputs = kOperands<Rule> + (kPass != kForward);
template <Pass kPass> constexpr int kOutputs = kPass == kForward ? 1 : (kPass & 1) + (kPass >> 1 & 1) + (kPass >> 2);
// A private rule of which only the slope is used has no value.
template <class Rule, Pass kPass>
constexpr bool kHasPass = kPass == kForward ? !requires { Rule::slope_only; } : kPass < (1 << kOperands<Rule>);

// The zero rule: a gradient of exactly zero stays zero, whatever the slope.
template <class Rule, class V> GRADOPS_INLINE V chain(V grad, V slope) {
  if constexpr (kSelects<Rule>) {
    return select((grad != 0) & (slope != 0), grad * slope, 0);
  } else {
    return select(grad != 0, grad * slope, 0);
  }
}

template <int kOperand, class Slopes> GRADOPS_INLINE auto partial(Slopes slopes) {
  if constexpr (!requires { slopes.x; }) {
    return slopes;
  } else if constexpr (kOperand < 2) {
    return kOperand == 0 ? slopes.x : slopes.y;
  } else {
    return slopes.z;
  }
}

// It asks for the address and not for a call, since nvcc loses a pack of arguments within `requires`.
template <class Rule, int kOperand, class V>
constexpr bool kHasFarSlope = kIsAlgebraic<Rule> || requires { &Rule::template far_slope<V>; } ||
                              requires { &Rule::template far_slope<kOperand, V>; };

template <class Rule, int kOperand, class... V> GRADOPS_INLINE auto far_slope(V... arguments) {
  if constexpr (kIsAlgebraic<Rule>) {
    return partial<kOperand>(Rule::slope(Far<V>(arguments)...));
  } else if constexpr (kOperands<Rule> == 1) {
    return Rule::far_slope(arguments...);
  } else {
    return Rule::template far_slope<kOperand>(arguments...);
  }
}

// NaN where the plain product stands.
template <class Rule, int kOperand, class V, class... Rest> GRADOPS_OUTLINE V far_product(V grad, Rest... arguments) {
  const V product = (Far<V>(grad) * far_slope<Rule, kOperand>(arguments...)).value();
  return select((math::is_finite(grad) & ... & math::is_finite(arguments)), product, math::kNan);
}

// The product may be in range where the slope is not. Only a gradient that pulls it back needs a second look.
template <class Rule, int kOperand, class V, class... Rest>
GRADOPS_INLINE V times_slope(V grad, V slope, Rest... arguments) {
  const V product = chain<Rule>(grad, slope);
  if constexpr (kHasFarSlope<Rule, kOperand, V>) {
    const auto small = abs(slope)<V::tiny, large = abs(slope)> V::huge;
    if (any(small | large)) [[unlikely]] {
      const auto lost = (small & (abs(grad) > 1)) | (large & (abs(grad) < 1) & (grad != 0));
      if (!any(lost)) return product;
      using Full = typename V::Full;
      const V far(far_product<Rule, kOperand>(Full(grad), Full(arguments)...));
      return select(lost & (far == far), far, product);
    }
  }
  return product;
}

template <class Rule, Pass kPass, class V, class... Arguments>
GRADOPS_INLINE void evaluate_on(const V* in, const V* parameters, V* out, Arguments... arguments) {
  constexpr int known = sizeof...(arguments), first_operand = kPass != kForward;
  if constexpr (known < kOperands<Rule>) {
    evaluate_on<Rule, kPass>(in, parameters, out, arguments..., in[first_operand + known]);
  } else if constexpr (known < kOperands<Rule> + kParameters<Rule> + kHasWideParameter<Rule>) {
    evaluate_on<Rule, kPass>(in, parameters, out, arguments..., parameters[known - kOperands<Rule>]);
  } else if constexpr (kPass == kForward) {
    out[0] = Rule::value(arguments...);
  } else {
    const auto slopes = Rule::slope(arguments...);  // the compiler drops those that are not stored
    if constexpr (kPass & kBackwardX) out[0] = times_slope<Rule, 0>(in[0], partial<0>(slopes), arguments...);
    if constexpr (kPass & kBackwardY)
      out[kPass & kBackwardX] = times_slope<Rule, 1>(in[0], partial<1>(slopes), arguments...);
    if constexpr (kPass & kBackwardZ)
      out[kOutputs<kPass> - 1] = times_slope<Rule, 2>(in[0], partial<2>(slopes), arguments...);
  }
}

// The k-th of the parameters that `evaluate` takes, from those of the op.
template <class Rule, class V> GRADOPS_INLINE V parameter(const double* given, int k) {
  return k == 1 && kHasWideParameter<Rule> ? given[0] - static_cast<typename V::Element>(given[0]) : given[k];
}

template <class Rule, Pass kPass, class V> GRADOPS_INLINE void evaluate(const V* in, const V* parameters, V* out) {
  evaluate_on<Rule, kPass>(in, parameters, out);
}

}  // namespace gradops::rules
