// How a Dirichlet draw moves with its shapes. A shape moves only its own log weight, so that its share keeps its
// quantile in the Beta distribution of that share (Jankowiak and Obermeyer 2018, arXiv:1806.01851).
#include "ops/rows/along.h"

namespace gradops::ops::rows::dirichlet {

using E = Expression;
using kernels::rows::kDominant;

// It reads the output, so higher derivatives follow the same path. A dominant entry sums the others, which subtracting
// it from the total would lose.
E slope(const Context& c) {
  const Along along(c);
  const E a = to_opmath(c["a"]), total = along.sum(a), leads = a / total > kDominant;
  const E rest = select(leads, along.sum(select(leads, 0, a)), total - a);
  const E y = to_opmath(c["y"]), log_share = along("log_softmax", {y}), wins = log_share > std::log(kDominant);
  const E log_odds = select(wins, y - along("logsumexp", {select(wins, -math::kInfinity, y)}),
                            log_share - E::value("log1mexp", {log_share}));
  return E::value("_beta_implicit_grad", {a, rest, log_odds});
}

// The Jacobian is diagonal, so both modes take this formula.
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
