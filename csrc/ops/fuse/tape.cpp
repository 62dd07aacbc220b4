#include "ops/fuse/tape.h"

#include "ops/singular/node_kinds.h"

namespace gradops::ops::fuse {

// Few numbers are so round, so one that changes at every call makes few graphs.
int Tape::number(double value) {
  const double size = std::abs(value);
  const bool is_round = size == 0.5 || size == 0.25 || std::isinf(size) || (size <= 8 && size == std::floor(size));
  return is_round ? constant(value) : run_time_number(value);
}

int Tape::run_time_number(double value) {
  const size_t k = std::ranges::find(numbers, value) - numbers.begin();
  if (k == numbers.size()) numbers.push_back(value);
  return add({.kind = Node::kInput, .constant = -1. - k});
}

int Tape::shape(c10::IntArrayRef sizes, c10::Device device) {
  for (size_t k = 0; k < shapes.size(); ++k) {
    if (shapes[k].device == device && sizes.equals(shapes[k].sizes)) return k;
  }
  Shape& added = shapes.emplace_back();
  added.sizes.assign(sizes.begin(), sizes.end()), added.device = device;
  return shapes.size() - 1;
}

bool Tape::scales(int node, int other) const {
  using enum singular::NodeKind;
  const Node& own = nodes[node];
  const singular::NodeKind kind = own.rule ? singular::kind_of(*own.rule) : kOpaque;
  if (own.arguments.size() == 1) return kind == kSubtract && own.arguments[0] == other;
  const bool is_first = own.arguments[0] == other;
  if (!(kind == kProduct && (is_first || own.arguments[1] == other)) && !(kind == kQuotient && is_first)) return false;
  const Node& factor = nodes[own.arguments[is_first]];
  return is_number(factor) &&
         std::isnormal(factor.kind == Node::kConstant ? factor.constant : numbers[-1 - factor.constant]);
}

void Tape::clear() {
  while (!values.empty()) values.pop_back();  // in this order, no relay frees a long chain of others
  nodes.clear(), inputs.clear(), numbers.clear(), shapes.clear(), input_bytes = 0;
}

Step Step::of_node(int node) {
  Step step;
  step.node_ = node;
  return step;
}

int Step::own_node(int first) const {
  const bool is_new = !is_constant() && node_ >= first && !tape->nodes[node_].is_leaf();
  return is_new ? node_ : value("mul", {*this, 1}).node();
}

Step Step::value(const graph::Rule& rule, c10::ArrayRef<Step> arguments) {
  Node node{.kind = Node::kRule, .rule = &rule};
  node.arguments.reserve(arguments.size());
  for (const Step& x : arguments) {
    const bool is_parameter = std::ssize(node.arguments) >= rule.info.operand_count();
    node.arguments.push_back(is_parameter ? tape->constant(x.constant()) : x.node());
  }
  return of_node(tape->add(std::move(node)));
}

}  // namespace gradops::ops::fuse
