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
template <class Rule> constexpr bool kSelects = Rule::info.selects;
template <class Rule> constexpr bool kHasInteger = requires { Rule::integer(0, 0); };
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

template <class Rule, Pass kPass, class V, class... Arguments>
GRADOPS_INLINE void evaluate_on(const V* in, const V* parameters, V* out, Arguments... arguments) {
  constexpr int known = sizeof...(arguments), first_operand = kPass != kForward;
  if constexpr (known < kOperands<Rule>) {
    evaluate_on<Rule, kPass>(in, parameters, out, arguments..., in[first_operand + known]);
  } else if constexpr (known < kOperands<Rule> + kParameters<Rule>) {
    evaluate_on<Rule, kPass>(in, parameters, out, arguments..., parameters[known - kOperands<Rule>]);
  } else if constexpr (kPass == kForward) {
    out[0] = Rule::value(arguments...);
  } else if constexpr (kOperands<Rule> == 1) {
    out[0] = chain<Rule>(in[0], Rule::slope(arguments...));
  } else {
    const auto partials = Rule::slope(arguments...);  // the compiler drops those that are not stored
    if constexpr (kPass & kBackwardX) out[0] = chain<Rule>(in[0], partials.x);
    if constexpr (kPass & kBackwardY) out[kPass & kBackwardX] = chain<Rule>(in[0], partials.y);
    if constexpr (kPass & kBackwardZ) out[kOutputs<kPass> - 1] = chain<Rule>(in[0], partials.z);
  }
}

template <class Rule, Pass kPass, class V> GRADOPS_INLINE void evaluate(const V* in, const V* parameters, V* out) {
  evaluate_on<Rule, kPass>(in, parameters, out);
}

}  // namespace gradops::rules
