// The logarithm of a sum of exponentials. docs/reductions.md has the formulas.
#include "ops/rows/along.h"

namespace gradops::ops::rows::logsumexp {

using namespace kernels::rows;

Expression slope(const Context& c) { return Along(c)("logsumexp_slope", {to_opmath(c["x"])}); }

// exp(x - total). Infinities that are equal to the total share the gradient, as they do in the exact slope.
Expression slope_from_output(const Context& c) {
  const Expression total = Along(c).from_numbers(c["total"]), is_infinite(total.tensor().isinf());
  return select(is_infinite, slope(c), Expression::value("exp", {to_opmath(c["x"]) - total}));
}

Tensors backward(const Tensors& grads, const Context& c) {
  if (is_final_backward({grads[0], c["x"]})) return Along(c).kernel("logsumexp_backward", {c["x"], grads[0]});
  return {chain(Along(c).from_numbers(grads[0]), slope(c)).tensor()};
}

Tensors backward_from_output(const Tensors& grads, const Context& c) {
  if (is_final_backward({grads[0], c["x"]}))
    return Along(c).kernel("logsumexp_from_output_backward", {c["x"], grads[0], c["total"]});
  return {chain(Along(c).from_numbers(grads[0]), slope_from_output(c)).tensor()};
}

template <Expression (*kSlope)(const Context&)> Tensors tangent(const Tensors& tangents, const Context& c) {
  const Along along(c);
  return {along.to_numbers(along.dot(to_opmath(tangents[0]), kSlope(c)))};
}

// The Jacobian is symmetric, so both modes take this formula.
Tensors slope_change(const Tensors& directions, const Context& c) {
  const Expression p = slope(c);
  return {chain(Along(c).centred(to_opmath(directions[0]), p), p).tensor()};
}

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  const Slot x = row("x"), total = number("total"), grad = number("grad"), shares = row("shares");
  define(library, {.name = "logsumexp", .operands = {x}, .outputs = {total}}, kAlgorithm<Logsumexp>,
         {{{"x"}}, backward, tangent<slope>});
  define(library, {.name = "logsumexp_backward", .operands = {x, grad}, .outputs = {shares}},
         kAlgorithm<LogsumexpBackward>);
  define(library, {.name = "logsumexp_slope", .operands = {x}, .outputs = {shares}}, kAlgorithm<LogsumexpSlope>,
         {{{"x"}}, slope_change, slope_change});
  define_public(library, {.name = "logsumexp",
                          .options = "int[1] dim, bool keepdim=False",
                          .autocast = Autocast::kFloat32OnCuda,
                          .for_complex = "aten::logsumexp"});

  // For patch(): where later code takes 1 - exp(x - total), only a slope from the same rounded total cancels it.
  define(library, {.name = "logsumexp_from_output", .operands = {x}, .outputs = {total}}, kAlgorithm<Logsumexp>,
         {{{"x", "total"}}, backward_from_output, tangent<slope_from_output>});
  define(library, {.name = "logsumexp_from_output_backward", .operands = {x, grad, total}, .outputs = {shares}},
         kAlgorithm<LogsumexpFromOutputBackward>);
}

}  // namespace gradops::ops::rows::logsumexp
