// The pathwise derivative of a Dirichlet sample. Each concentration moves only its own log weight, such that its
// component keeps its quantile in its Beta marginal (Jankowiak and Obermeyer 2018, arXiv:1806.01851).
#include "ops/rows/along.h"

namespace gradops::ops::rows::dirichlet {

using E = Expression;
using kernels::rows::kDominant;

// Reads the output y, so that higher derivatives follow the same sample path. For a dominant entry, `rest` sums the
// other entries, since total - a would cancel.
E slope(const Context& c) {
  const Along along(c);
  const E a = to_opmath(c["a"]), total = along.sum(a), leads = a / total > kDominant;
  const E rest = select(leads, along.sum(select(leads, 0, a)), total - a);
  const E y = to_opmath(c["y"]), log_share = along("log_softmax", {y}), wins = log_share > std::log(kDominant);
  const E log_odds = select(wins, y - along("logsumexp", {select(wins, -math::kInfinity, y)}),
                            log_share - E::value("log1mexp", {log_share}));
  return E::value("_beta_implicit_grad", {a, rest, log_odds});
}

// The Jacobian is diagonal, so forward and reverse mode share this formula.
Tensors change(const Tensors& directions, const Context& c) {
  return {chain(to_opmath(directions[0]), slope(c)).tensor()};
}

Tensors as_drawn(const Call& call) { return {call["log_weights"].clone()}; }

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  define(library,
         {.name = "dirichlet_path",
          .operands = {row("a"), row("log_weights")},
          .outputs = {row("y")},
          .title = "gradops.distributions.Dirichlet"},
         {.algorithm = -1, .first = as_drawn}, {{{"a", "y"}}, change, change});
}

}  // namespace gradops::ops::rows::dirichlet
