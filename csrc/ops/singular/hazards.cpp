#include "ops/singular/hazards.h"

#include <ranges>
#include <set>

#include "ops/graph/differentiate.h"
#include "ops/singular/node_kinds.h"

namespace gradops::ops::singular {
namespace hazards {

using graph::Builder, graph::Symbol, graph::Symbols;

// NaN where x is not finite, and else 0.
Symbol is_not_finite(const Symbol& x) { return Symbol::value("sub", {x, x, 1}); }

Symbol sign_of(const Singularity& singularity, const Symbol& value, const Symbols& x) {
  switch (singularity.sign) {
    case Singularity::kValueOfZero:
      return value == 0;
    case Singularity::kZeroOrInfinite:
      return x[1].is_constant() && x[1].constant() >= 1 ? 0 : (x[0] == 0) + is_not_finite(value);
    case Singularity::kOperandOfOne:
      return Symbol::value("abs", {x[0]}) == 1;
    case Singularity::kOrigin:
      return select(x[0], 0, x[1] == 0);
    default:
      return is_not_finite(value);
  }
}

// A tangent may vanish on its way to a source, and would then pass for a mask's. So this adds the inputs that it comes
// from.
void add_origins(int node, const std::vector<bool>& is_differentiated, std::set<int>& origins) {
  const Builder& builder = Builder::current();
  std::set<int> open{node};
  while (!open.empty()) {
    const int n = open.extract(std::prev(open.end())).value();
    const graph::Node& own = builder[n];
    if (own.kind == graph::Node::kInput && is_differentiated[n]) origins.insert(n);
    const auto is_factor = [&](int k) { return builder[k].kind == graph::Node::kInput && !is_differentiated[k]; };
    if (own.rule && (own.rule->info.selects ||
                     (kind_of(*own.rule) == NodeKind::kProduct && std::ranges::any_of(own.arguments, is_factor))))
      continue;
    for (size_t k = 0; k < own.arguments.size(); ++k) {
      if (graph::depends_on(own, k) && !(own.kind == graph::Node::kCustom && k > 1)) open.insert(own.arguments[k]);
    }
  }
}

struct Source {
  graph::Node node;
  Symbols arguments;
  std::vector<int> operands;  // those that are differentiated
  Symbol is_met;
};

// With `sees_factors`, a product with a 0 that has no gradient is a mask too. `live` gets, for each node, what is not 0
// at the entries that no mask drops.
std::vector<Source> find_sources(const Symbols& outputs, std::vector<bool> is_differentiated, bool sees_factors,
                                 Symbols& live) {
  const Builder& builder = Builder::current();
  int end = is_differentiated.size();
  for (const Symbol& output : outputs) end = std::max(end, output.node() + 1);
  const auto passes = [&](const graph::Node& node, size_t k) {
    return graph::depends_on(node, k) && is_differentiated[node.arguments[k]] &&
           !(node.rule && node.grad_mask == rules::kForward && node.rule->info.selects &&
             node.rule->info.reads[k] == rules::kNeither &&
             node.rule->constant_slope(k, std::array{1., 1.}.data()) == 0);
  };
  for (int n = is_differentiated.size(); n < end; ++n) {
    is_differentiated.push_back(false);
    for (size_t k = 0; k < builder[n].arguments.size(); ++k)
      is_differentiated[n] = is_differentiated[n] || passes(builder[n], k);
  }

  live.assign(end, 0);  // never negative
  for (const Symbol& output : outputs) live[output.node()] = 1;
  std::vector<Source> sources;
  for (int n = end; n-- > 0;) {
    if (live[n].is_zero() || !is_differentiated[n]) continue;
    Source source{builder[n], {}, {}, 0};
    // A slope in a derived graph is infinite only where a value of that graph is a source.
    const graph::Rule* rule = source.node.grad_mask == rules::kForward ? source.node.rule : nullptr;
    for (const int argument : source.node.arguments) source.arguments.push_back(Symbol::of_node(argument));
    for (size_t k = 0; k < source.arguments.size(); ++k) {
      if (!passes(source.node, k)) continue;
      source.operands.push_back(k);
      Symbol through = live[n];
      if (rule && rule->info.selects) {
        through = Symbol::value("abs", {Symbol::times_slope(*rule, k, through, source.arguments)});
      } else if (!rule && k == 0 && source.node.rule && source.node.rule->info.selects) {
        Symbols arguments = source.arguments;
        arguments[0] = through, through = Symbol::value("abs", {Symbol::like(source.node, arguments)});
      } else if (rule && kind_of(*rule) == NodeKind::kProduct && !is_differentiated[source.node.arguments[1 - k]]) {
        const Symbol& factor = source.arguments[1 - k];
        through = factor.is_zero() ? 0 : sees_factors && !factor.is_constant() ? select(factor, through, 0) : through;
      }
      Symbol& total = live[source.node.arguments[k]];
      const auto is_always = [](const Symbol& x) { return x.is_constant() && !x.is_zero(); };
      total = is_always(total) || is_always(through) ? 1 : total + through;
    }
    const Singularity* singularity = rule ? singularity_of(*rule) : nullptr;
    if (singularity) source.is_met = chain(live[n], sign_of(*singularity, Symbol::of_node(n), source.arguments));
    // Only its own node finds its curvature at the origin. Where that cannot run, a length has the slope 0.
    if (rule == &graph::rule_named("hypot") && !sees_factors) source.is_met = chain(live[n], Symbol::of_node(n) == 0);
    if (!source.is_met.is_zero()) sources.push_back(std::move(source));
  }
  return sources;
}

}  // namespace hazards

graph::Symbol singular_entries(const graph::Symbols& outputs, const std::vector<bool>& is_differentiated) {
  graph::Symbol any = 0;
  graph::Symbols live;
  for (const hazards::Source& source :
       hazards::find_sources(outputs, is_differentiated, false, live) | std::views::reverse)
    any = any + source.is_met;
  return any;
}

// The NaN enters at the source's operand, so that a mask before the source still drops it.
graph::Symbol shadow_of(const graph::Symbol& output, const std::vector<bool>& is_differentiated,
                        c10::ArrayRef<Shadow> shadows, bool is_forward) {
  using graph::Symbol;
  graph::Symbols arguments{0}, partials, live;
  const auto add = [&](const Symbol& argument, const Symbol& partial) {
    arguments.push_back(argument);
    partials.push_back(partial.is_constant() ? partial : Symbol::like({.kind = graph::Node::kStopGradient}, {partial}));
  };
  for (const hazards::Source& source : hazards::find_sources({output}, is_differentiated, true, live)) {
    for (const int k : source.operands) {
      const graph::Rule& rule = *source.node.rule;
      const Symbol slope = Symbol::times_slope(rule.output_of ? *rule.output_of : rule, k, 1, source.arguments);
      // What overflows has a slope that does, and is_met is NaN there.
      const bool overflows = singularity_of(rule)->sign == Singularity::kOverflow;
      const Symbol poison = overflows ? source.is_met : select(source.is_met, hazards::is_not_finite(slope), 0);
      std::set<int> places{source.arguments[k].node()};
      if (is_forward) hazards::add_origins(*places.begin(), is_differentiated, places);
      for (const int place : places) add(Symbol::of_node(place), poison);
    }
  }
  const double share = 1. / shadows.size();  // so that no derivative grows from step to step
  for (const auto& [input, value] : shadows) {
    if (!live[input].is_zero()) add(value, live[input].is_constant() ? share : select(live[input], share, 0));
  }
  arguments.insert(arguments.end(), partials.begin(), partials.end());
  return partials.empty() ? 0 : Symbol::like({.kind = graph::Node::kCustom}, arguments);
}

graph::Symbol loud_where_singular(const graph::Symbol& output, const std::vector<bool>& is_differentiated,
                                  c10::ArrayRef<Shadow> shadows, bool is_forward) {
  const graph::Symbol shadow = shadow_of(output, is_differentiated, shadows, is_forward);
  return shadow.is_zero() ? output
                          : graph::Symbol::like({.kind = graph::Node::kCustom}, {output, output, shadow, 1, 1});
}

}  // namespace gradops::ops::singular
