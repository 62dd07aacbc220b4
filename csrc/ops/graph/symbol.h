// Arithmetic that adds nodes to the current Builder. A rule's `curvature` runs on it, and so do the passes.
#pragma once

#include "ops/graph/arithmetic.h"
#include "ops/graph/graph.h"

namespace gradops::ops::graph {

using Symbols = std::vector<Symbol>;

class Symbol : public Arithmetic<Symbol> {
 public:
  Symbol(double constant) : Arithmetic(constant) {}
  static Symbol of_node(int node);

  int node() const { return is_constant() ? Builder::current().constant(constant()) : node_; }

  // A node like this one, on other arguments.
  static Symbol like(const Node& node, const Symbols& arguments);
  static Symbol kernel(const Rule& rule, GradMask grad_mask, const Symbols& arguments) {
    return like({.kind = Node::kRule, .rule = &rule, .grad_mask = grad_mask}, arguments);
  }
  static Symbol value(const char* rule, const Symbols& arguments) {
    return kernel(rule_named(rule), rules::kForward, arguments);
  }
  // grad times the partial in that operand, under the zero rule. `arguments` are the rule's operands and parameters.
  static Symbol times_slope(const Rule& rule, int operand, const Symbol& grad, Symbols arguments);
  static Symbol slope(const char* rule, int operand, Symbols arguments) {
    return times_slope(rule_named(rule), operand, 1, std::move(arguments));
  }
  // Raises once it is needed.
  static Symbol unsupported(const char* message) { return like({.kind = Node::kUnsupported, .message = message}, {}); }
  static std::optional<Symbol> merge_factor(const Symbol& factor, const Symbol& x);

  friend Symbol operator<(const Symbol& a, const Symbol& b) { return value("_less", {a, b}); }
  friend Symbol operator>(const Symbol& a, const Symbol& b) { return b < a; }
  friend Symbol operator==(const Symbol& a, const Symbol& b) { return value("_equal", {a, b}); }
  friend Symbol select(const Symbol& holds, const Symbol& a, const Symbol& b) {
    return value("_select", {holds, a, b});
  }

 private:
  Symbol() = default;
  int node_ = 0;
};

// The arguments of a node, given a symbol for each node of its graph.
Symbols arguments_of(const Node& node, const Symbols& values);
// All nodes of a graph, or only its outputs, given a symbol for each of its inputs.
Symbols values_on(const Graph& graph, Symbols values);
Symbols outputs_on(const Graph& graph, Symbols inputs);

}  // namespace gradops::ops::graph
