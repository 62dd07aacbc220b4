// The logarithm of a sum of exponentials. docs/ops.md has the formulas.
#include "ops/rows/along.h"

namespace gradops::ops::rows::logsumexp {

using namespace kernels::rows;

Expression slope(const Context& c) { return Along(c)("logsumexp_slope", {to_opmath(c["x"])}); }

Tensors backward(const Tensors& grads, const Context& c) {
  if (is_final_backward({grads[0], c["x"]})) return Along(c).kernel("logsumexp_backward", {c["x"], grads[0]});
  return {chain(Along(c).from_numbers(grads[0]), slope(c)).tensor()};
}

Tensors tangent(const Tensors& tangents, const Context& c) {
  const Along along(c);
  return {along.to_numbers(along.dot(to_opmath(tangents[0]), slope(c)))};
}

// The Jacobian is symmetric, so both modes take this formula.
Tensors slope_change(const Tensors& directions, const Context& c) {
  const Expression p = slope(c);
  return {chain(Along(c).centred(to_opmath(directions[0]), p), p).tensor()};
}

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  const Slot x = row("x"), total = number("total"), grad = number("grad"), shares = row("shares");
  define(library, {.name = "logsumexp", .operands = {x}, .outputs = {total}}, kAlgorithm<Logsumexp>,
         {{{"x"}}, backward, tangent});
  define(library, {.name = "logsumexp_backward", .operands = {x, grad}, .outputs = {shares}},
         kAlgorithm<LogsumexpBackward>);
  define(library, {.name = "logsumexp_slope", .operands = {x}, .outputs = {shares}}, kAlgorithm<LogsumexpSlope>,
         {{{"x"}}, slope_change, slope_change});
  define_public(library, {.name = "logsumexp",
                          .options = "int[1] dim, bool keepdim=False",
                          .autocast = Autocast::kFloat32OnCuda,
                          .for_complex = "aten::logsumexp"});
}

}  // namespace gradops::ops::rows::logsumexp
