#include "ops/pointwise/symbol.h"

namespace gradops::ops::pointwise {
namespace {

// `arguments` are the rule's operands and parameters.
Symbol symbol_times_slope(const Rule& rule, int operand, const Symbol& grad, std::vector<Symbol> arguments) {
  const int count = rule.info.operand_count();
  if (rule.info.reads[operand] == rules::kNeither) {
    double parameters[rules::kMostParameters] = {};
    for (int k = 0; k < rule.info.parameter_count(); ++k) parameters[k] = arguments[count + k].constant();
    const double slope = rule.constant_slope(operand, parameters);
    if (slope == 1) return grad;
    if (slope == 0 && rule.info.selects) return 0;
  }
  for (int k = 0; k < count; ++k) {
    if (!(rule.info.reads[operand] >> k & 1)) arguments[k] = 1;  // so that nothing is computed or saved for it
  }
  arguments.insert(arguments.begin(), grad);
  return Symbol({.rule = &rule, .grad_mask = mask_of(operand), .arguments = std::move(arguments)});
}

bool is_plain_slope(const Symbol& x) {
  const Symbol::Node* node = x.node();
  return node && node->grad_mask != rules::kForward && !node->rule->info.selects && node->arguments[0].is_constant() &&
         node->arguments[0].constant() == 1;
}

}  // namespace

Symbol Symbol::value(const char* rule, std::vector<Symbol> arguments) {
  // A factor of a slope becomes its gradient. That saves a step, and keeps the product where the slope underflows.
  const std::string_view name = rule;
  if ((name == "_times" || (name == "mul" && arguments[0].is_constant())) && is_plain_slope(arguments[1])) {
    Node product = *arguments[1].node();
    product.arguments[0] = arguments[0];
    return Symbol(std::move(product));
  }
  return Symbol({.rule = &rule_named(rule), .arguments = std::move(arguments)});
}

Symbol Symbol::slope(const char* rule, int operand, std::vector<Symbol> arguments) {
  return symbol_times_slope(rule_named(rule), operand, 1, std::move(arguments));
}

Symbol Symbol::times_derivative(size_t k, const Symbol& direction) const {
  const auto& [input, refusal, rule, grad_mask, arguments] = *node_;
  if (direction.is_zero() || arguments[k].is_constant()) return 0;
  if (grad_mask == rules::kForward) {
    if (!rule->info.slope_from_output) return symbol_times_slope(*rule, k, direction, arguments);
    return symbol_times_slope(rule_named(rule->info.slope_from_output), 0, direction, {*this});
  }
  // A backward pass is linear in its gradient, also where that is zero.
  const int operand = std::countr_zero<unsigned>(grad_mask);
  const std::vector<Symbol> of_rule(arguments.begin() + 1, arguments.end());
  if (k == 0) return symbol_times_slope(*rule, operand, direction, of_rule);
  if (!rule->curvature) return 0;
  const auto [xx, xy, xz, yy, yz, zz] = rule->curvature(of_rule);
  const Symbol* entries[3][3] = {{&xx, &xy, &xz}, {&xy, &yy, &yz}, {&xz, &yz, &zz}};
  return chain(direction, chain(arguments[0], *entries[operand][k - 1]));
}

}  // namespace gradops::ops::pointwise
