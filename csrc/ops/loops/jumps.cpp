#include "ops/loops/jumps.h"

#include <ATen/OpMathType.h>

#include "ops/core/types.h"

namespace gradops::ops::loops {
namespace jumping {

using graph::Symbol, graph::Symbols;

// The search ends between neighbouring floats, so a jump is within a few of these spacings of the root.
constexpr double kSpacings = 4;
// A step under this many roundings of f's largest term is the noise of a cancellation.
constexpr double kRoundings = 64;

bool is_one_of(const graph::Node& node, std::initializer_list<std::string_view> rules) {
  return node.rule && node.grad_mask == rules::kForward && std::ranges::count(rules, node.rule->info.name);
}

Symbol size_of(const Symbol& x) { return Symbol::value("abs", {x}); }

struct Switch {
  Symbol state;  // changes at a jump
  Symbol level;  // has a fixed value there
};

// None for a node that is continuous.
std::optional<Switch> switch_of(const graph::Node& node, const Symbol& value, const Symbols& x) {
  if (is_one_of(node, {"_less", "_less_equal"})) return Switch{value, x[0] - x[1]};
  if (is_one_of(node, {"_floor", "_ceil", "_trunc", "_round", "_sign"})) return Switch{value, x[0]};
  if (is_one_of(node, {"copysign", "_copysign_flat_at_zero"})) return Switch{x[1] < 0, x[1]};
  if (is_one_of(node, {"mod"})) return Switch{Symbol::value("_round", {(x[0] - value) / x[1]}), x[0] / x[1]};
  if (is_one_of(node, {"atan2"})) return Switch{select(x[1] < 0, x[0] < 0, 0), x[0]};
  return std::nullopt;
}

// The value of each node.
Symbols values_at(const graph::Graph& f, Symbols inputs, const Symbol& x) {
  inputs[0] = x;
  return values_on(f, std::move(inputs));
}

// The nodes that depend on x, and whose jumps are f's. A slope of the user's own stands in for those within it.
std::vector<int> nodes_that_count(const graph::Graph& f) {
  std::vector<bool> moves(f.nodes.size()), counts(f.nodes.size());
  moves[0] = counts[f.outputs[0].node] = true;
  for (size_t n = f.input_count(); n < f.nodes.size(); ++n)
    moves[n] = std::ranges::any_of(f.nodes[n].arguments, [&](int k) { return bool(moves[k]); });
  std::vector<int> found;
  for (size_t n = f.nodes.size(); n-- > f.input_count();) {
    if (!counts[n] || !moves[n] || f.nodes[n].kind != graph::Node::kRule) continue;
    found.push_back(n);
    for (const int argument : f.nodes[n].arguments) counts[argument] = true;
  }
  return found;
}

}  // namespace jumping

graph::Symbol equation_of_root(const graph::Graph& f, const graph::Symbols& inputs) {
  using namespace jumping;
  const at::ScalarType type = *f.outputs[0].type;
  const int output = f.outputs[0].node;
  const Symbol root = Symbol::like({.kind = graph::Node::kStopGradient}, {inputs[0]});
  const Symbol step = kSpacings * epsilon_of(type) * size_of(root) + tiny_of(type);
  const Symbols at = values_at(f, inputs, inputs[0]), below = values_at(f, inputs, root - step),
                above = values_at(f, inputs, root + step), further = values_at(f, inputs, root + 3 * step);
  const auto switch_in = [&](const Symbols& values, int n) {
    return switch_of(f.nodes[n], values[n], arguments_of(f.nodes[n], values));
  };

  Symbol of_jump = at[output], largest = 0;
  for (const int n : nodes_that_count(f)) {
    if (const std::optional<Switch> own = switch_in(at, n))
      of_jump = select(switch_in(below, n)->state == switch_in(above, n)->state, of_jump, own->level);
    if (!is_one_of(f.nodes[n], {"add", "sub"})) continue;
    const Symbol term = size_of(at[f.nodes[n].arguments[0]]);
    largest = select(largest < term, select(term < math::kInfinity, term, largest), largest);
  }
  if (of_jump.node() == at[output].node()) return at[output];
  // Neither side may come near 0, as it does at a kink. The slope moves f as far between `above` and `further`.
  const Symbol noise =
      kRoundings * epsilon_of(at::toOpMathType(type)) * largest + 2 * size_of(further[output] - above[output]);
  const Symbol least = Symbol::value("_minimum", {size_of(below[output]), size_of(above[output])});
  return select(noise < least, of_jump, at[output]);
}

}  // namespace gradops::ops::loops
