// Describes each rule struct to the generic code.
#include <utility>

#include "all_rules.h"
#include "families.h"
#include "ops/expression.h"

namespace gradops::ops {
namespace {

template <class R, size_t... kArguments> Rule describe(int family, int index, std::index_sequence<kArguments...>) {
  Rule rule{R::info, family, index, rules::kHasPass<R, rules::kForward>, rules::kHasInteger<R>, requires {
              R::needs_nonzero_integer_y;
            }};
  if constexpr (requires(std::vector<Expression> e) { R::curvature(e[kArguments]...); }) {
    rule.curvature = [](const std::vector<Expression>& arguments) -> rules::Hessian<Expression> {
      if constexpr (rules::kOperands<R> == 1) {
        return {R::curvature(arguments[kArguments]...), 0, 0};
      } else {
        return R::curvature(arguments[kArguments]...);
      }
    };
  }
  if constexpr (R::info.reads[0] == rules::kNeither || R::info.reads[1] == rules::kNeither) {
    rule.constant_slope = [](int operand, const double* parameters) {
      using V = math::Number<double>;
      const V inputs[] = {1, 1, 1}, numbers[] = {parameters[0], parameters[1]};
      V slopes[2];
      rules::evaluate<R, rules::kOperands<R> == 1 ? rules::kBackwardX : rules::kBackwardXY>(inputs, numbers, slopes);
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
}

}  // namespace

std::vector<Rule>& all_rules() {
  static std::vector<Rule> all = [] {
    std::vector<Rule> found;
    int family = 0;
#define GRADOPS_ADD_FAMILY(name) add_family(found, family++, rules::name{});
    GRADOPS_FOR_EACH_FAMILY(GRADOPS_ADD_FAMILY)
    return found;
  }();
  return all;
}

}  // namespace gradops::ops
