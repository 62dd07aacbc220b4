#include "ops/graph/simplify.h"

#include "ops/graph/symbol.h"

namespace gradops::ops::graph {
namespace {

using enum rules::GradMask;
using Result = std::optional<Symbol>;

bool is_one(const Symbol& x) { return x.is_constant() && x.constant() == 1; }
bool is_finite(const Symbol& x) { return x.is_constant() && std::isfinite(x.constant()); }

// The arguments of x, if it is the value of that rule. Otherwise none.
Symbols made_by(const char* rule, const Symbol& x) {
  const Node& node = Builder::current()[x.node()];
  Symbols arguments;
  for (size_t k = 0; node.rule == &rule_named(rule) && node.grad_mask == kForward && k < node.arguments.size(); ++k)
    arguments.push_back(Symbol::of_node(node.arguments[k]));
  return arguments;
}

// A minus sign moves outwards, until a sum or a constant takes it in.
Symbol without_sign(const Symbol& x, bool& is_negative) {
  const Symbols inner = made_by("neg", x);
  return is_negative ^= !inner.empty(), inner.empty() ? x : inner[0];
}

Symbol with_sign(const Symbol& x, bool is_negative) {
  const Symbol own = without_sign(x, is_negative);
  return is_negative ? -own : own;
}

// `rule` is mul, _times or div.
Symbol product(const char* rule, const Symbol& a, const Symbol& b) {
  bool is_negative = false;
  Symbol x = without_sign(a, is_negative), y = without_sign(b, is_negative);
  const bool commutes = &rule_named(rule) != &rule_named("div");
  if (y.is_constant() && std::abs(y.constant()) == 1) return with_sign(x, is_negative != (y.constant() < 0));
  if (commutes && x.is_constant() && std::abs(x.constant()) == 1)
    return with_sign(y, is_negative != (x.constant() < 0));
  if (y.is_constant() || x.is_constant())
    (y.is_constant() ? y : x) = with_sign(y.is_constant() ? y : x, std::exchange(is_negative, false));
  const bool needs_no_zero_rule = commutes && (is_finite(y) || (x.is_constant() && !x.is_zero()));
  return with_sign(Symbol::value(needs_no_zero_rule ? "mul" : rule, {x, y}), is_negative);
}
Symbol times(const Symbol& a, const Symbol& b) { return product("_times", a, b); }

Symbol sum(const Symbol& a, const Symbol& b, bool subtracts) {
  bool is_negative = false;
  const Symbol x = without_sign(a, is_negative), y = without_sign(b, subtracts);
  if (is_negative == subtracts) return with_sign(Symbol::value("add", {x, y, 1}), is_negative);
  return Symbol::value("sub", {subtracts ? x : y, subtracts ? y : x, 1});
}

// From the arguments x, low and high, or from a gradient and those.
Result clipped(const Symbols& x) {
  return Symbol::value("_clip_max", {Symbol::value("_clip_min", {x[0], x[1]}), x[2]});
}
Result gradient_of_clipped(const Symbols& x) {
  const Symbol inner =
      Symbol::kernel(rule_named("_clip_max"), kBackwardX, {x[0], Symbol::value("_clip_min", {x[1], x[2]}), x[3]});
  return Symbol::kernel(rule_named("_clip_min"), kBackwardX, {inner, x[1], x[2]});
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
      {rule("neg"), kForward, [](auto& x) -> Result { return with_sign(x[0], true); }},
      {rule("add"), kForward, [](auto& x) { return is_one(x[2]) ? sum(x[0], x[1], false) : Result(); }},
      {rule("sub"), kForward, [](auto& x) { return is_one(x[2]) ? sum(x[0], x[1], true) : Result(); }},
      {rule("mul"), kForward, [](auto& x) -> Result { return product("mul", x[0], x[1]); }},
      {rule("div"), kForward, [](auto& x) -> Result { return product("div", x[0], x[1]); }},
      {rule("_times"), kForward, [](auto& x) -> Result { return times(x[0], x[1]); }},
      {rule("square"), kForward, [](auto& x) -> Result { return product("mul", x[0], x[0]); }},
      {rule("square"), kBackwardX, [](auto& x) -> Result { return product("mul", times(x[0], x[1]), 2); }},
      {rule("_exp_from_output"), kBackwardX, [](auto& x) -> Result { return times(x[0], x[1]); }},
      {rule("mul"), kBackwardX, [](auto& x) -> Result { return times(x[0], x[2]); }},
      {rule("mul"), kBackwardY, [](auto& x) -> Result { return times(x[0], x[1]); }},
      {rule("_times"), kBackwardY,
       [](auto& x) -> Result { return Symbol::kernel(rule_named("_times"), kBackwardX, {x[0], 1, x[1]}); }},
      {rule("_clip_between"), kForward, clipped},
      {rule("_clip_between"), kBackwardX, gradient_of_clipped},
      {rule("_maximum"), kBackwardY,
       [](auto& x) -> Result { return Symbol::kernel(rule_named("_maximum"), kBackwardX, {x[0], x[2], x[1]}); }},
      {rule("_minimum"), kBackwardY,
       [](auto& x) -> Result { return Symbol::kernel(rule_named("_minimum"), kBackwardX, {x[0], x[2], x[1]}); }},
      {rule("_select"), kBackwardY, [](auto& x) -> Result { return select(x[1], x[0], 0); }},
      {rule("_select"), kBackwardZ, [](auto& x) -> Result { return select(x[1], 0, x[0]); }},
  };
  return *all;
}

Symbol simplified(const Rule* rule, GradMask grad_mask, Symbols x, bool keeps_bits) {
  const int first = grad_mask != kForward, inputs = first + rule->info.operand_count();
  for (int k = 0; k < inputs; ++k) {
    if (!(rule->info.inputs_read(grad_mask) >> k & 1)) x[k] = 1;
  }
  if (const Rule* shortcut = x.back().is_constant() ? rule->shortcut_for(x.back().constant()) : nullptr;
      shortcut && grad_mask <= kBackwardX) {
    rule = shortcut, x.pop_back();
  }
  if (grad_mask == kForward && rule->output_of) rule = rule->output_of;
  if (keeps_bits) return Symbol::kernel(*rule, grad_mask, x);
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
  bool is_negative = false;
  if (first) x[0] = without_sign(x[0], is_negative);
  return with_sign(Symbol::kernel(*rule, grad_mask, x), is_negative);
}

}  // namespace

Graph simplify(const Graph& graph, bool keeps_bits) {
  Builder builder(graph.is_number);
  Symbols values;
  for (const Node& node : graph.nodes) {
    values.push_back(node.kind == Node::kInput      ? Symbol::of_node(values.size())
                     : node.kind == Node::kConstant ? node.constant
                     : node.kind == Node::kRule
                         ? simplified(node.rule, node.grad_mask, arguments_of(node, values), keeps_bits)
                         : values[node.arguments[0]]);
  }
  std::vector<Output> outputs = graph.outputs;
  for (Output& output : outputs) output.node = values[output.node].node();
  return builder.finish(std::move(outputs));
}

}  // namespace gradops::ops::graph
