#include "ops/graph/differentiate.h"

#include "ops/graph/symbol.h"

namespace gradops::ops::graph {

bool depends_on(const Node& node, size_t k) {
  if (node.kind == Node::kCustom) return k >= 1 && k <= node.arguments.size() / 2;
  if (node.kind != Node::kRule) return false;
  if (node.grad_mask == rules::kForward) return std::cmp_less(k, node.input_count());
  const int compared = node.rule->only_compared[std::countr_zero<unsigned>(node.grad_mask)] << 1;
  return (node.rule->info.inputs_read(node.grad_mask) & ~compared) >> k & 1;
}

std::vector<bool> nodes_of_derivatives(const Graph& graph) {
  std::vector<bool> is_passed(graph.nodes.size()), is_read(graph.nodes.size());
  for (const Output& output : graph.outputs) is_passed[output.node] = true;
  for (size_t n = graph.nodes.size(); n-- > 0;) {
    const Node& node = graph.nodes[n];
    for (size_t k = 0; k < node.arguments.size(); ++k) {
      const bool is_in_slope =
          node.kind == Node::kRule || (node.kind == Node::kCustom && 2 * k > node.arguments.size());
      if (is_read[n] || (is_passed[n] && is_in_slope)) is_read[node.arguments[k]] = true;
      if (is_passed[n] && depends_on(node, k)) is_passed[node.arguments[k]] = true;
    }
    if (is_passed[n]) is_read[n] = true;
  }
  return is_read;
}

namespace {

// A copy of a graph in a new Builder, after the inputs for some directions.
class Differentiation {
 public:
  Differentiation(const Graph& graph, size_t directions) : graph_(graph), builder_(inputs_after(directions)) {
    for (const Node& node : graph.nodes) {
      const bool is_input = node.kind == Node::kInput;
      values_.push_back(is_input ? Symbol::of_node(directions + values_.size())
                                 : Symbol::like(node, arguments_of(node, values_)));
    }
  }

  // direction * the derivative of node n in its k-th argument, under the zero rule. Both modes take this.
  Symbol times_derivative(int n, size_t k, const Symbol& direction) const {
    const Node& node = graph_.nodes[n];
    if (direction.is_zero() || !depends_on(node, k) || values_[node.arguments[k]].is_constant()) return 0;
    if (node.kind == Node::kCustom) return chain(direction, values_[node.arguments[k + node.arguments.size() / 2]]);
    const Rule& rule = *node.rule;
    Symbols arguments = arguments_of(node, values_);
    if (node.grad_mask == rules::kForward) {
      const Rule* at_output = rule.output_of                ? &rule
                              : rule.info.slope_from_output ? &rule_named(rule.info.slope_from_output)
                                                            : nullptr;
      return at_output ? Symbol::times_slope(*at_output, 0, direction, {values_[n]})
                       : Symbol::times_slope(rule, k, direction, arguments);
    }
    // A backward kernel is linear in its gradient, also where that is zero.
    const int operand = std::countr_zero<unsigned>(node.grad_mask);
    const Symbol grad = arguments[0];
    arguments.erase(arguments.begin());
    if (k == 0) return Symbol::times_slope(rule, operand, direction, arguments);
    if (!rule.curvature) return 0;
    const auto [xx, xy, xz, yy, yz, zz] = rule.curvature(arguments);
    const Symbol* entries[3][3] = {{&xx, &xy, &xz}, {&xy, &yy, &yz}, {&xz, &yz, &zz}};
    return chain(direction, chain(grad, *entries[operand][k - 1]));
  }

  // A plain zero would leave autograd's graph, and the next derivative would raise. So it is a function of an input.
  int node_of(const Symbol& derivative, int input) const {
    return (derivative.is_zero() ? Symbol::value("_flat", {values_[input]}) : derivative).node();
  }

  Derived finish(std::vector<Output> outputs, std::vector<int> inputs = {}) const {
    Derived derived{.inputs = std::move(inputs)};
    derived.graph = builder_.finish(std::move(outputs), &derived.sources);
    return derived;
  }

 private:
  std::vector<bool> inputs_after(size_t directions) const {
    std::vector<bool> is_number(directions);
    is_number.insert(is_number.end(), graph_.is_number.begin(), graph_.is_number.end());
    return is_number;
  }

  const Graph& graph_;
  Builder builder_;
  Symbols values_;
};

}  // namespace

Derived reverse_mode(const Graph& graph, c10::ArrayRef<int> given, c10::ArrayRef<Wanted> wanted,
                     std::optional<c10::ScalarType> type) {
  const Differentiation copy(graph, given.size());
  Symbols grads(graph.nodes.size(), 0);
  std::vector<bool> is_reached(graph.nodes.size());
  for (size_t k = 0; k < given.size(); ++k) {
    const int node = graph.outputs[given[k]].node;
    grads[node] = grads[node] + Symbol::of_node(k), is_reached[node] = true;
  }
  for (size_t n = graph.nodes.size(); n-- > 0;) {
    const Node& node = graph.nodes[n];
    for (size_t k = 0; is_reached[n] && k < node.arguments.size(); ++k) {
      const int argument = node.arguments[k];
      grads[argument] = grads[argument] + copy.times_derivative(n, k, grads[n]);
      if (depends_on(node, k)) is_reached[argument] = true;
    }
  }
  std::vector<Output> outputs;
  std::vector<int> inputs;
  for (const auto& [input, sum] : wanted) {
    if (is_reached[input]) outputs.push_back({copy.node_of(grads[input], input), type, sum}), inputs.push_back(input);
  }
  return copy.finish(std::move(outputs), std::move(inputs));
}

Derived forward_mode(const Graph& graph, c10::ArrayRef<int> given, std::optional<c10::ScalarType> type) {
  const Differentiation copy(graph, given.size());
  Symbols tangents(graph.nodes.size(), 0);
  for (size_t k = 0; k < given.size(); ++k) tangents[given[k]] = Symbol::of_node(k);
  for (size_t n = 0; n < graph.nodes.size(); ++n) {
    const auto& arguments = graph.nodes[n].arguments;
    for (size_t k = 0; k < arguments.size(); ++k)
      tangents[n] = tangents[n] + copy.times_derivative(n, k, tangents[arguments[k]]);
  }
  std::vector<Output> outputs;
  for (const auto& [node, own, sum] : graph.outputs) {
    if (!own || c10::isFloatingType(*own))
      outputs.push_back({copy.node_of(tangents[node], given[0]), type ? type : own, sum});
  }
  return copy.finish(std::move(outputs));
}

}  // namespace gradops::ops::graph
