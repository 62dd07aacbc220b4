// The Cholesky factor. docs/linalg.md has the formulas.
#include <ATen/ops/linalg_cholesky_ex.h>
#include <ATen/ops/linalg_solve_triangular.h>

#include "ops/matrices/zero_rule.h"

namespace gradops::ops::matrices::cholesky {

using namespace kernels::matrices;

Tensor transposed_if(bool condition, const Tensor& x) { return condition ? x.mT() : x; }

// LAPACK is column-major, so asking for the opposite factor of the transpose gives a row-major result without a copy.
Tensors large(const Call& call) {
  const bool upper = call.option("upper").toBool(), turns = !call.option("by_columns").toBool();
  const auto [turned, info] = at::linalg_cholesky_ex(transposed_if(turns, call["a"]), upper != turns);
  const Tensor factor = transposed_if(turns, turned);
  const int* numbers = info.const_data_ptr<int>();
  if (call.option("fails_as_torch").toBool() ||
      (info.is_cpu() && std::none_of(numbers, numbers + info.numel(), std::identity()))) {
    return {factor, info};
  }
  // LAPACK fails at a NaN, but our kernels propagate it and report no failure. Match them.
  const Tensor has_nan = has_nonzero(transposed_if(upper, call["a"]).isnan().tril());
  return {at::where(has_nan, math::kNan, factor), at::where(has_nan.reshape_as(info), 0, info)};
}

// L^-1 S L^-T for a lower triangular L, and likewise for an upper one.
Tensor solve_both_sides(const Tensor& triangle, const Tensor& s, bool upper) {
  const Tensor half = at::linalg_solve_triangular(triangle, s, upper, /*left=*/true);
  return at::linalg_solve_triangular(triangle.mT(), half, !upper, /*left=*/false);
}

// The lower triangle, with half the diagonal.
Tensor lower_half(const Tensor& x) {
  const Tensor eye = identity(x);
  return chain(eye.cumsum(0) - eye.mul(0.5), x);
}

// Applies the zero rule to l. A failed factor may be finite, so test the log of its pivots, one of which is <= 0.
Tensor usable_factor(const Tensor& direction, const Tensor& l) {
  if (is_plainly_nonzero(direction)) return l;
  return ZeroRule(direction, l.diagonal(0, -2, -1).unsqueeze(-1).log())(l);
}

Tensors backward(const Tensors& grads, const Context& c) {
  const bool upper = c.option("upper").toBool();
  const Tensor grad = transposed_if(upper, grads[0]), lower = transposed_if(upper, c["factor"]);
  if (is_final_backward({grad, lower}) && (is_small(grad) || suits_single_kernel(grad)))
    return call("cholesky_backward", {grad, lower});
  const Tensor l = usable_factor(grad, lower), product = l.mT().matmul(grad).tril();
  return {solve_both_sides(l.mT(), (product + product.tril(-1).mT()).mul(0.5), /*upper=*/true)};
}

Tensors tangent(const Tensors& tangents, const Context& c) {
  const bool upper = c.option("upper").toBool();
  const Tensor l = usable_factor(tangents[0], transposed_if(upper, c["factor"]));
  const Tensor symmetric = (tangents[0] + tangents[0].mT()).mul(0.5);
  return {transposed_if(upper, l.matmul(lower_half(solve_both_sides(l, symmetric, /*upper=*/false))))};
}

KernelCall private_call(const Call& call, const Tensor& a, bool raises) {
  return fallible_call(call, raises, "cholesky",
                       {a, call.option("upper"), /*fails_as_torch=*/false, /*by_columns=*/call.option("upper")});
}

// potrf reads one triangle, and factors the symmetric matrix that mirroring it gives.
std::pair<Tensor, Tensor> with_and_without_diagonal(const Call& call, const Tensor& x) {
  const bool upper = call.option("upper").toBool();
  return {triangle(x, upper, 0), triangle(x, upper, upper ? 1 : -1)};
}

KernelCall call_of_potrf(const Call& call) {
  const auto [whole, strict] = with_and_without_diagonal(call, call["a"]);
  return private_call(call, whole + strict.mT(), true);
}

Tensors potrf_backward(const Call& call, const Tensors& grads) {
  const auto [whole, strict] = with_and_without_diagonal(call, call_of_potrf(call).gradients(call, grads)[0]);
  return {whole + strict};
}

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  const Slot a{"a", "nn"}, factor{"factor", "nn", {}, Slot::kAsOptionSays};
  // `fails_as_torch` is for patch(): models expect a NaN input to be a failure, and a failed factor to be finite.
  const char* options = "bool upper=False, bool fails_as_torch=False, bool by_columns=False";
  define(library, {.name = "cholesky", .operands = {a}, .outputs = {factor, kInfo}, .options = options},
         by<Cholesky>(large, "is not positive definite: it fails at the leading minor of order"),
         {{{"factor"}}, backward, tangent});
  define(library,
         {.name = "cholesky_backward", .operands = {{"grad", "nn"}, {"lower", "nn"}}, .outputs = {{"by_a", "nn"}}},
         by<CholeskyBackward>());

  for (const bool raises : {true, false}) {
    const std::string name = raises ? "cholesky" : "cholesky_ex";
    define_public(library,
                  {.name = name,
                   .operands = {a},
                   .outputs = raises ? std::vector{factor} : std::vector{factor, kInfo},
                   .options = "bool upper=False",
                   .autocast = Autocast::kFloat32OnCpu,
                   .for_complex = "aten::linalg_" + name},
                  calling([=](const Call& call) { return private_call(call, call["a"], raises); }));
  }
  define_public(library,
                {.name = "potrf",
                 .operands = {a},
                 .outputs = {factor},
                 .options = "bool upper=True",
                 .autocast = Autocast::kFloat32OnCpu},
                {[](const Call& call) { return call_of_potrf(call).outputs(); }, potrf_backward});
}

}  // namespace gradops::ops::matrices::cholesky
