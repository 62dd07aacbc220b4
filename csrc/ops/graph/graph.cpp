#include "ops/graph/graph.h"

namespace gradops::ops::graph {
namespace {

void check_parameters(const Graph& graph, const Node& node) {
  const rules::Info& info = node.rule->info;
  for (int k = 0; k < info.parameter_count(); ++k) {
    const Node& given = graph.nodes[node.arguments[node.input_count() + k]];
    const char* unmet = given.kind == Node::kConstant ? unmet_requirement(info.parameters[k], given.constant) : nullptr;
    TORCH_CHECK_VALUE(!unmet, "gradops.", info.name + (info.name[0] == '_'), ": ", info.parameters[k].name, " must be ",
                      unmet, ", but got ", given.constant);
  }
}

}  // namespace

std::array<double, rules::kMostParameters> Graph::parameters_of(const Node& node) const {
  std::array<double, rules::kMostParameters> values{};
  for (int k = 0; k < node.rule->info.parameter_count(); ++k)
    values[k] = nodes[node.arguments[node.input_count() + k]].constant;
  return values;
}

bool Graph::needs_double() const {
  return std::ranges::any_of(nodes,
                             [&](const Node& x) { return x.rule && x.rule->needs_double(parameters_of(x).data()); });
}

Builder::Builder(std::vector<bool> is_number)
    : outer_(std::exchange(current_, this)),
      is_number_(std::move(is_number)),
      nodes_(is_number_.size(), {Node::kInput}) {}

int Builder::add(Node node) {
  const uint64_t head[] = {uint64_t(node.kind << 8 | node.grad_mask), std::bit_cast<uint64_t>(node.constant),
                           node.rule ? uintptr_t(node.rule) : uintptr_t(node.message)};
  std::string key(reinterpret_cast<const char*>(head), sizeof head);
  key.append(reinterpret_cast<const char*>(node.arguments.data()), node.arguments.size() * sizeof(int));
  const auto [found, is_new] = by_key_.try_emplace(std::move(key), nodes_.size());
  if (is_new) nodes_.push_back(std::move(node));
  return found->second;
}

Graph Builder::finish(std::vector<Output> outputs, std::vector<int>* sources) const {
  std::vector<bool> is_live(nodes_.size());
  std::fill_n(is_live.begin(), sources ? 1 : is_number_.size(), true);
  for (const Output& output : outputs) is_live[output.node] = true;
  size_t operations = 0;
  for (size_t n = nodes_.size(); n-- > 0;) {
    if (!is_live[n]) continue;
    TORCH_CHECK_NOT_IMPLEMENTED(nodes_[n].kind != Node::kUnsupported, nodes_[n].message);
    operations += !nodes_[n].is_leaf();
    for (const int argument : nodes_[n].arguments) is_live[argument] = true;
  }

  Graph graph{.outputs = std::move(outputs)};
  std::vector<int> renumbered(nodes_.size());
  for (size_t n = 0; n < nodes_.size(); ++n) {
    if (!is_live[n]) continue;
    renumbered[n] = graph.nodes.size();
    Node& node = graph.nodes.emplace_back(nodes_[n]);
    for (int& argument : node.arguments) argument = renumbered[argument];
    if (node.rule) check_parameters(graph, node);
    if (node.kind == Node::kInput) graph.is_number.push_back(is_number_[n]);
    if (node.kind == Node::kInput && sources) sources->push_back(n);
  }
  for (Output& output : graph.outputs) output.node = renumbered[output.node];
  TORCH_CHECK_VALUE(
      operations <= kMostOperations && graph.input_count() <= kMostInputs && graph.outputs.size() <= kMostOutputs,
      "gradops.graph: a graph or its derivative has over ", kMostOperations, " operations, ", kMostInputs,
      " inputs or ", kMostOutputs, " outputs");
  return graph;
}

}  // namespace gradops::ops::graph
