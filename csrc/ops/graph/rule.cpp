#include "ops/graph/rule.h"

#include <utility>

#include "all_rules.h"
#include "families.h"
#include "ops/graph/symbol.h"

namespace gradops::ops::graph {
namespace {

using Curvature = rules::HessianOfThree<Symbol>;

Curvature padded(const Symbol& xx) { return {xx, 0, 0, 0, 0, 0}; }
Curvature padded(const rules::Hessian<Symbol>& h) { return {h.xx, h.xy, 0, h.yy, 0, 0}; }
[[maybe_unused]] Curvature padded(const Curvature& h) { return h; }

template <class R, int... kMask> constexpr int grad_masks_of(std::integer_sequence<int, kMask...>) {
  return ((rules::kHasKernel<R, GradMask{kMask}> << kMask) | ...);
}

template <class R, size_t... kArguments> Rule describe(std::index_sequence<kArguments...>) {
  Rule rule{.info = R::info, .grad_masks = grad_masks_of<R>(std::make_integer_sequence<int, rules::kGradMasks>{})};
  rule.has_integer = rules::kHasInteger<R>;
  rule.is_only_in_graphs = rules::kIsOnlyInGraphs<R>;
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

template <class... Rs> void add_family(std::vector<Rule>& all, const char* name, rules::Family<Rs...>) {
  const size_t first = all.size();
  (all.push_back(describe<Rs>(std::make_index_sequence<rules::kOperands<Rs> + rules::kParameters<Rs>>{})), ...);
  for (size_t k = first; k < all.size(); ++k)
    all[k].number = k, all[k].family = name, all[k].index = k - first,
    all[k].is_light = rules::kIsLight<rules::Family<Rs...>>;
}

}  // namespace

const std::vector<Rule>& all_rules() {
  static auto* all = [] {
    auto* found = new std::vector<Rule>;
#define GRADOPS_ADD_FAMILY(name) add_family(*found, #name, rules::name{});
    GRADOPS_FOR_EACH_FAMILY(GRADOPS_ADD_FAMILY)
    TORCH_INTERNAL_ASSERT(found->size() <= kMostRules);
    for (Rule& rule : *found) {
      for (Rule& other : *found) {
        if (other.info.output_of && std::string_view(other.info.output_of) == rule.info.name)
          rule.from_output = &other, other.output_of = &rule;
      }
    }
    return found;
  }();
  return *all;
}

[[gnu::noinline]] const Rule* find_rule(std::string_view name) {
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

const Rule* Rule::shortcut_for(double y) const {
  const char* name = shortcut ? shortcut(y) : nullptr;
  return name ? find_rule(name) : nullptr;
}

bool Rule::needs_double(const double* parameters) const {
  using Float = math::Format<float>;
  for (int k = 0; k < info.parameter_count(); ++k) {
    const auto kind = info.parameters[k].kind;
    if (kind == rules::Parameter::kLowerBound || kind == rules::Parameter::kUpperBound) continue;  // only compared
    const double size = std::abs(parameters[k]);
    if (size != 0 && std::isfinite(size) && (size < Float::tiny || size > Float::huge)) return true;
  }
  return false;
}

const char* unmet_requirement(const rules::Parameter& parameter, double x) {
  using enum rules::Parameter::Kind;
  static_assert(rules::kHighestOrder == 200);
  switch (parameter.kind) {
    case kFinite:
      return std::isfinite(x) ? nullptr : "finite";
    case kPositive:
      return std::isfinite(x) && x > 0 ? nullptr : "finite and positive";
    case kNonNegative:
      return std::isfinite(x) && x >= 0 ? nullptr : "finite and not negative";
    case kNonZero:
      return std::isfinite(x) && x != 0 ? nullptr : "finite and not zero";
    case kOrder:
      return x >= 0 && x <= rules::kHighestOrder && x == std::floor(x) ? nullptr : "from 0 to 200";
    case kChoice:
      return x == 0 || x == 1 ? nullptr : "0 or 1";
    default:
      return nullptr;
  }
}

}  // namespace gradops::ops::graph
