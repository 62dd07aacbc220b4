// One kernel of a rule as a plain function, for the code that torch.compile generates.
// This folder ships with the headers, but is private.
#pragma once

#include <tuple>

#include "../rules/evaluate.h"

namespace gradops::compiled {

template <int kIndex, class... Rules>
std::tuple_element_t<kIndex, std::tuple<Rules...>> rule_at(rules::Family<Rules...>);
template <class Family, int kIndex> using RuleAt = decltype(rule_at<kIndex>(Family{}));

// The kernel has one output. Its arguments are its inputs, and then the parameters that `evaluate` takes.
template <class Rule, int kMask, class V> GRADOPS_INLINE V step(const V* arguments) {
  constexpr rules::GradMask grad_mask{kMask};
  V result;
  rules::evaluate<Rule, grad_mask>(arguments, arguments + rules::kInputs<Rule, grad_mask>, &result);
  return result;
}

}  // namespace gradops::compiled
