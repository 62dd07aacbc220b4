// What a kernel does to one number: the same code on every back end.
#pragma once

#include <type_traits>
#include <utility>

#include "rule.h"

namespace gradops::rules {

// Names one of a rule's kernels: a bit for each operand whose gradient it computes, or none for the value.
enum GradMask : int { kForward = 0, kBackwardX = 1, kBackwardY = 2, kBackwardXY = 3, kBackwardZ = 4 };
constexpr int kGradMasks = 1 << kMostOperands, kMostInputs = 1 + kMostOperands, kMostOutputs = kMostOperands;

template <class Rule> constexpr int kOperands = Rule::info.operand_count();
template <class Rule> constexpr int kParameters = Rule::info.parameter_count();
template <class Rule> constexpr bool kHasWideParameter = Rule::info.wide_parameter;
template <class Rule> constexpr bool kIsAlgebraic = Rule::info.algebraic;
template <class Rule> constexpr bool kSelects = Rule::info.selects;
template <class Rule> constexpr bool kHasInteger = requires { Rule::integer(0, 0); };
template <class Rule> constexpr bool kStandsAlone = requires { Rule::stands_alone; };
// The inputs are the incoming gradient, in a backward pass, and then the operands.
template <class Rule, GradMask kMask> constexpr int kInputs = kOperands<Rule> + (kMask != kForward);
template <GradMask kMask>
constexpr int kOutputs = kMask == kForward ? 1 : (kMask & 1) + (kMask >> 1 & 1) + (kMask >> 2);
template <class Rule> constexpr bool kIsOnlyInGraphs = std::is_base_of_v<OnlyInGraphs, Rule>;
// A private rule of which only the slope is used has no value.
template <class Rule, GradMask kMask>
constexpr bool kHasKernel =
    kMask == kForward ? !requires { Rule::slope_only; } : kMask < (1 << kOperands<Rule>) && !kIsOnlyInGraphs<Rule>;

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

// Within `requires`, nvcc rejects a call with a pack of arguments, and the address of a template. Unary plus works.
template <class Rule, int kOperand, class V>
constexpr bool kHasFarSlope = kIsAlgebraic<Rule> || requires { +Rule::template far_slope<V>; } ||
                              requires { +Rule::template far_slope<kOperand, V>; };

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

// The k-th argument of a rule's formulas: an operand, or after those a parameter.
template <class Rule, GradMask kMask, int k, class In, class V>
GRADOPS_INLINE V argument(const In& in, const V* parameters) {
  if constexpr (k < kOperands<Rule>) {
    return in[(kMask != kForward) + k];
  } else {
    return parameters[k - kOperands<Rule>];
  }
}

// The product may be in range where the slope is not. Only a gradient that pulls it back needs a second look.
template <class Rule, int kOperand, int... k, class In, class V>
GRADOPS_INLINE V times_slope(const In& in, const V* parameters, V slope) {
  if constexpr (!kHasFarSlope<Rule, kOperand, V>) {
    return chain<Rule>(in[0], slope);
  } else {
    constexpr bool underflows = Rule::info.slope_underflows;
    if (math::all_finite<underflows>(slope)) [[likely]] {
      // Beside a normal slope, the zero rule only turns -0 into 0.
      return underflows && V::R::has_fast_fma ? fma(in[0], slope, 0) : chain<Rule>(in[0], slope);
    }
    const V grad = in[0], product = chain<Rule>(grad, slope);
    auto lost = (abs(slope) > V::huge) & (abs(grad) < 1) & (grad != 0);
    if constexpr (underflows) lost = lost | ((abs(slope) < V::tiny) & (abs(grad) > 1));
    if (!any(lost)) return product;
    using Full = typename V::Full;
    const V far(far_product<Rule, kOperand>(Full(grad), Full(argument<Rule, kBackwardX, k>(in, parameters))...));
    return select(lost & (far == far), far, product);
  }
}

template <class Rule, GradMask kMask, class In, class V, int... k>
GRADOPS_INLINE void evaluate_on(const In& in, const V* parameters, V* out, std::integer_sequence<int, k...>) {
  if constexpr (kMask == kForward) {
    out[0] = Rule::value(argument<Rule, kMask, k>(in, parameters)...);
  } else {
    const auto slopes = Rule::slope(argument<Rule, kMask, k>(in, parameters)...);  // the unused ones are dropped
    if constexpr (kMask & kBackwardX) out[0] = times_slope<Rule, 0, k...>(in, parameters, partial<0>(slopes));
    if constexpr (kMask & kBackwardY)
      out[kMask & kBackwardX] = times_slope<Rule, 1, k...>(in, parameters, partial<1>(slopes));
    if constexpr (kMask & kBackwardZ)
      out[kOutputs<kMask> - 1] = times_slope<Rule, 2, k...>(in, parameters, partial<2>(slopes));
  }
}

// The k-th of the parameters that `evaluate` takes, from those of the op.
template <class Rule, class V> GRADOPS_INLINE V parameter(const double* given, int k) {
  return k == 1 && kHasWideParameter<Rule> ? given[0] - static_cast<typename V::Element>(given[0]) : given[k];
}

// in[k] gives the k-th input, and is asked again wherever that is needed late. A CPU can then read it from memory
// again, and has its few registers free in between.
template <class Rule, GradMask kMask, class V, class In>
GRADOPS_INLINE void evaluate(const In& in, const V* parameters, V* out) {
  constexpr int count = kOperands<Rule> + kParameters<Rule> + kHasWideParameter<Rule>;
  evaluate_on<Rule, kMask>(in, parameters, out, std::make_integer_sequence<int, count>{});
}

}  // namespace gradops::rules
