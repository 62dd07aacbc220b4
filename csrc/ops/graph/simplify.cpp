#include "ops/graph/simplify.h"

#include "ops/graph/symbol.h"

namespace gradops::ops::graph {
namespace {

using enum rules::GradMask;
using Result = std::optional<Symbol>;

bool is_one(const Symbol& x) { return x.is_constant() && x.constant() == 1; }
Symbol times(const Symbol& a, const Symbol& b) {
  return is_one(a) ? b : is_one(b) ? a : Symbol::value("_times", {a, b});
}

// A kernel, and what takes its place. That gets the kernel's arguments, and may decline.
struct Rewrite {
  const Rule& rule;
  GradMask grad_mask;
  Result (*result)(const Symbols& x);
};

const std::vector<Rewrite>& rewrites() {
  const auto& rule = rule_named;
  static const auto* all = new std::vector<Rewrite>{
      {rule("_flat"), kForward, [](auto&) -> Result { return 0; }},
      {rule("mul"), kForward, [](auto& x) { return is_one(x[0])   ? x[1]
                                                   : is_one(x[1]) ? x[0]
                                                                  : Result(); }},
      {rule("square"), kForward, [](auto& x) -> Result { return Symbol::value("mul", {x[0], x[0]}); }},
      {rule("mul"), kBackwardX, [](auto& x) -> Result { return times(x[0], x[2]); }},
      {rule("mul"), kBackwardY, [](auto& x) -> Result { return times(x[0], x[1]); }},
      {rule("_times"), kBackwardY,
       [](auto& x) -> Result { return Symbol::kernel(rule_named("_times"), kBackwardX, {x[0], 1, x[1]}); }},
      {rule("_select"), kBackwardY, [](auto& x) -> Result { return select(x[1], x[0], 0); }},
      {rule("_select"), kBackwardZ, [](auto& x) -> Result { return select(x[1], 0, x[0]); }},
  };
  return *all;
}

Symbol simplified(const Rule* rule, GradMask grad_mask, Symbols x) {
  const int first = grad_mask != kForward, inputs = first + rule->info.operand_count();
  for (int k = 0; k < inputs; ++k) {
    if (!(rule->info.inputs_read(grad_mask) >> k & 1)) x[k] = 1;
  }
  if (const Rule* shortcut = x.back().is_constant() ? rule->shortcut_for(x.back().constant()) : nullptr;
      shortcut && grad_mask <= kBackwardX) {
    rule = shortcut, x.pop_back();
  }
  if (grad_mask == kForward && rule->output_of) rule = rule->output_of;
  const int operand = std::countr_zero<unsigned>(grad_mask);
  if (first && rule->info.reads[operand] == rules::kNeither && !rule->info.selects &&
      std::all_of(x.begin() + 1, x.end(), std::mem_fn(&Symbol::is_constant))) {
    const double parameters[] = {x.back().constant(), 0};  // no rule with a constant slope has two
    return times(x[0], rule->constant_slope(operand, parameters));
  }
  for (const Rewrite& rewrite : rewrites()) {
    if (&rewrite.rule != rule || rewrite.grad_mask != grad_mask) continue;
    if (const Result result = rewrite.result(x)) return *result;
  }
  return Symbol::kernel(*rule, grad_mask, x);
}

}  // namespace

Graph simplify(const Graph& graph) {
  Builder builder(graph.is_number);
  Symbols values;
  for (const Node& node : graph.nodes) {
    values.push_back(node.kind == Node::kInput      ? Symbol::of_node(values.size())
                     : node.kind == Node::kConstant ? node.constant
                     : node.kind == Node::kRule     ? simplified(node.rule, node.grad_mask, arguments_of(node, values))
                                                    : values[node.arguments[0]]);
  }
  std::vector<Output> outputs = graph.outputs;
  for (Output& output : outputs) output.node = values[output.node].node();
  return builder.finish(std::move(outputs));
}

}  // namespace gradops::ops::graph
