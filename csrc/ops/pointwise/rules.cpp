// Describes each rule struct to the generic code.
#include <span>
#include <utility>

#include "all_rules.h"
#include "families.h"
#include "ops/pointwise/symbol.h"

namespace gradops::ops::pointwise {
namespace {

using Curvature = rules::HessianOfThree<Symbol>;

Curvature padded(const Symbol& xx) { return {xx, 0, 0, 0, 0, 0}; }
Curvature padded(const rules::Hessian<Symbol>& h) { return {h.xx, h.xy, 0, h.yy, 0, 0}; }
[[maybe_unused]] Curvature padded(const Curvature& h) { return h; }

template <class R, size_t... kArguments> Rule describe(int family, int index, std::index_sequence<kArguments...>) {
  Rule rule{R::info, family, index, rules::kHasKernel<R, rules::kForward>, rules::kHasInteger<R>};
  rule.needs_nonzero_integer_y = requires { R::needs_nonzero_integer_y; };
  if constexpr (requires { R::only_compared; }) std::ranges::copy(R::only_compared, rule.only_compared);
  rule.stands_alone = rules::kStandsAlone<R>;
  if constexpr (requires(std::vector<Symbol> e) { R::curvature(e[kArguments]...); }) {
    rule.curvature = [](const std::vector<Symbol>& e) { return padded(R::curvature(e[kArguments]...)); };
  }
  if constexpr (std::ranges::count(R::info.reads, rules::kNeither) > 0) {
    rule.constant_slope = [](int operand, const double* parameters) {
      using V = math::Number<double>;
      const V inputs[] = {1, 1, 1, 1}, numbers[] = {parameters[0], parameters[1]};
      V slopes[rules::kMostOperands];
      rules::evaluate<R, GradMask{(1 << rules::kOperands<R>)-1}>(inputs, numbers, slopes);
      return slopes[operand].uniform();
    };
  }
  if constexpr (requires { R::shortcut(0); }) rule.shortcut = R::shortcut;
  return rule;
}

template <class... Rs> void add_family(std::vector<Rule>& all, int family, rules::Family<Rs...>) {
  int index = 0;
  (all.push_back(
       describe<Rs>(family, index++, std::make_index_sequence<rules::kOperands<Rs> + rules::kParameters<Rs>>{})),
   ...);
  for (Rule& rule : std::span(all).last(sizeof...(Rs))) rule.is_light = rules::kIsLight<rules::Family<Rs...>>;
}

}  // namespace

std::vector<Rule>& all_rules() {
  static auto* all = [] {
    auto* found = new std::vector<Rule>;
    int family = 0;
#define GRADOPS_ADD_FAMILY(name) add_family(*found, family++, rules::name{});
    GRADOPS_FOR_EACH_FAMILY(GRADOPS_ADD_FAMILY)
    return found;
  }();
  return *all;
}

GRADOPS_RARE const Rule* find_rule(std::string_view name) {
  static const auto* by_name = [] {
    auto* map = new std::unordered_map<std::string_view, const Rule*>;
    for (const Rule& rule : all_rules()) (*map)[rule.info.name] = &rule;
    return map;
  }();
  const auto found = by_name->find(name);
  return found == by_name->end() ? nullptr : found->second;
}

const Rule& rule_named(std::string_view name) {
  const Rule* found = find_rule(name);
  TORCH_CHECK(found, "gradops has no rule named ", name);
  return *found;
}

}  // namespace gradops::ops::pointwise
