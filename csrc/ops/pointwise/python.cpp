#include "ops/pointwise/python.h"

#include "ops/graph/differentiate.h"
#include "ops/graph/simplify.h"
#include "ops/graph/symbol.h"
#include "ops/pointwise/graph_op.h"
#include "ops/pointwise/parameters.h"

namespace gradops::ops::pointwise {
namespace {

std::vector<std::string> names_in(const char* const (&names)[2]) { return {names, std::ranges::find(names, nullptr)}; }

std::vector<int> dims_in(uint64_t mask) {
  std::vector<int> dims;
  for (; mask; mask &= mask - 1) dims.push_back(-1 - std::countr_zero(mask));
  return dims;
}

GraphDescription described(const graph::Graph& given, bool needs_double, bool keeps_bits = false) {
  const graph::Graph graph = simplify(given, keeps_bits);
  GraphDescription description{graph.is_number, {}, {}, needs_double};
  for (const graph::Node& node : graph.nodes) {
    description.nodes.push_back({node.rule ? std::optional(node.rule->info.name) : std::nullopt,
                                 node.grad_mask,
                                 {node.arguments.begin(), node.arguments.end()},
                                 node.kind == graph::Node::kConstant ? std::optional(node.constant) : std::nullopt});
  }
  for (const auto& [node, type, sum] : graph.outputs)
    description.outputs.push_back(
        {node, dims_in(sum.summed), dims_in(sum.dropped), !type || at::isFloatingType(*type)});
  return description;
}

}  // namespace

std::vector<RuleDescription> describe_rules() {
  std::vector<RuleDescription> all;
  for (const Rule& rule : graph::all_rules()) {
    const rules::Info& info = rule.info;
    RuleDescription& described = all.emplace_back();
    described = {info.name, rule.family,         rule.index,    info.operand_count(),
                 {},        info.wide_parameter, rule.is_light, rule.stands_alone};
    if (info.output_of) described.output_of = info.output_of;
    described.aliases = names_in(info.aliases);
    for (const rules::Parameter& parameter : c10::ArrayRef(info.parameters, info.parameter_count())) {
      described.parameters.emplace_back(value_of_none(parameter), names_in(parameter.choices));
    }
    for (const auto& overloads : rule_ops[rule.number]) {
      for (const RuleOp* op : overloads) {
        if (op) described.ops.emplace_back(op->name, op->overload);
      }
    }
  }
  return all;
}

GraphDescription describe_graph(const std::string& text) {
  const GraphOp::Pointer op = GraphOp::of_text(text);
  return described(op->graph, op->needs_double);
}

GraphDescription describe_gradients(const std::string& text, const std::vector<int>& outputs,
                                    const std::vector<int>& inputs) {
  const GraphOp::Pointer op = GraphOp::of_text(text);
  std::vector<bool> is_number(outputs.size());
  is_number.insert(is_number.end(), op->graph.is_number.begin(), op->graph.is_number.end());
  std::vector<graph::Wanted> wanted;
  for (const int input : inputs) wanted.push_back({input});
  const graph::Derived derived = reverse_mode(op->graph, outputs, wanted, std::nullopt);

  graph::Builder builder(is_number);
  graph::Symbols taken;
  for (const int source : derived.sources) taken.push_back(graph::Symbol::of_node(source));
  const graph::Symbols computed = outputs_on(derived.graph, taken);
  std::vector<graph::Output> gradients;
  for (const int input : inputs) {
    const size_t k = std::ranges::find(derived.inputs, input) - derived.inputs.begin();
    gradients.push_back({(k < computed.size() ? computed[k] : 0).node()});
  }
  return described(builder.finish(std::move(gradients)), op->needs_double);
}

GraphDescription describe_call(const std::string& full_name, const std::vector<std::optional<double>>& constants) {
  const auto& op = dynamic_cast<const RuleOp&>(kernel_op(full_name));
  TORCH_CHECK_VALUE(constants.size() == op.arity(), op.title, " takes ", op.arity(), " arguments");
  const graph::Graph graph = graph_of_kernel(op.rule, op.grad_mask, std::vector<bool>(constants.size()), constants);
  return described(graph, graph.needs_double(), /*keeps_bits=*/true);
}

}  // namespace gradops::ops::pointwise
