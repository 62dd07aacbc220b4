#include "ops/graph/symbol.h"

namespace gradops::ops::graph {

Symbol Symbol::of_node(int node) {
  if (const Node& given = Builder::current()[node]; given.kind == Node::kConstant) return given.constant;
  Symbol symbol;
  symbol.node_ = node;
  return symbol;
}

Symbol Symbol::like(const Node& node, const Symbols& arguments) {
  Node copy = node;
  copy.arguments.clear();
  for (const Symbol& x : arguments) copy.arguments.push_back(x.node());
  return of_node(Builder::current().add(std::move(copy)));
}

Symbol Symbol::times_slope(const Rule& rule, int operand, const Symbol& grad, Symbols arguments) {
  const int count = rule.info.operand_count();
  if (rule.info.reads[operand] == rules::kNeither) {
    double parameters[rules::kMostParameters] = {};
    for (int k = 0; k < rule.info.parameter_count(); ++k) parameters[k] = arguments[count + k].constant();
    const double slope = rule.constant_slope(operand, parameters);
    if (slope == 1) return grad;
    if (slope == 0 && rule.info.selects) return 0;
  }
  TORCH_INTERNAL_ASSERT(rule.computes(mask_of(operand)), rule.info.name, " is OnlyInGraphs, but has no constant slope");
  for (int k = 0; k < count; ++k) {
    if (!(rule.info.reads[operand] >> k & 1)) arguments[k] = 1;  // so that nothing is computed or saved for it
  }
  arguments.insert(arguments.begin(), grad);
  return kernel(rule, mask_of(operand), arguments);
}

// The factor of a bare slope becomes its gradient. That saves a node, and keeps the product where the slope underflows.
std::optional<Symbol> Symbol::merge_factor(const Symbol& factor, const Symbol& x) {
  Node node = Builder::current()[x.node()];
  if (node.grad_mask == rules::kForward || node.rule->info.selects || node.arguments[0] != Symbol(1).node())
    return std::nullopt;
  node.arguments[0] = factor.node();
  return of_node(Builder::current().add(std::move(node)));
}

Symbols arguments_of(const Node& node, const Symbols& values) {
  Symbols arguments;
  for (const int argument : node.arguments) arguments.push_back(values[argument]);
  return arguments;
}

Symbols values_on(const Graph& graph, Symbols values) {
  for (const Node& node : c10::ArrayRef(graph.nodes).slice(values.size()))
    values.push_back(Symbol::like(node, arguments_of(node, values)));
  return values;
}

Symbols outputs_on(const Graph& graph, Symbols inputs) {
  const Symbols values = values_on(graph, std::move(inputs));
  Symbols outputs;
  for (const Output& output : graph.outputs) outputs.push_back(values[output.node]);
  return outputs;
}

}  // namespace gradops::ops::graph
