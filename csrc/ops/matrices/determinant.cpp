// Determinants. Their private ops take a matrix and its LU factors. docs/linalg.md has the formulas.
#include <ATen/ops/eye.h>
#include <ATen/ops/linalg_det.h>
#include <ATen/ops/linalg_lu_solve.h>
#include <ATen/ops/linalg_svd.h>

#include "ops/matrices/zero_rule.h"
#include "ops/pointwise/expression.h"

namespace gradops::ops::matrices::determinant {

using namespace kernels::matrices;

Tensors large_inverse_transpose(const Call& c) {
  const Tensor& lu = c["lu"];
  return {at::linalg_lu_solve(lu, c["pivots"], at::eye(lu.size(-1), lu.options()).expand_as(lu)).mT()};
}

// U diag(the product of the other singular values) V^T, with the sign of det(U V^T).
Tensor cofactors_by_svd(const Tensor& a) {
  const auto [u, s, vt] = at::linalg_svd(a);
  const Tensor is_own = at::eye(s.size(-1), s.options().dtype(at::kBool));
  const Tensor others = at::where(is_own, 1, s.unsqueeze(-1)).prod(-2, true, at::kDouble).to(s.scalar_type());
  const Tensor signs = as_matrices((at::linalg_det(u) * at::linalg_det(vt)).sign());
  // A row of zeros makes the other rows' cofactors exactly zero, which the zero rule counts on.
  const Tensor is_blank = a.eq(0).all(-1, true);
  return at::where(is_blank.sum(-2, true) > is_blank, 0, (u * others).matmul(vt) * signs);
}

// For a determinant that may itself be out of range. Each pivot is scaled so that the product up to it is near 1.
Tensor times_determinant(const Tensor& x, const Call& c) {
  using pointwise::Expression;
  const auto ldexp = [](const Tensor& y, const Tensor& exponent) {
    return Expression::value("ldexp", {Expression(y), Expression(exponent)}).tensor();
  };
  const Tensor lu = c["lu"].clone(), pivots = lu.diagonal(0, -2, -1);
  const Tensor exponents = pivots.abs().log2().nan_to_num(0, 0, 0).cumsum(-1).round();
  pivots.copy_(ldexp(pivots, -exponents.diff(1, -1, exponents.narrow(-1, 0, 1) * 0)));
  const Tensor fraction = call("det", {c["a"], lu, c["pivots"]})[0];
  return ldexp(x * as_matrices(fraction), as_matrices(exponents.select(-1, -1)));
}

Tensors large_cofactors(const Call& c) {
  Tensor inverse = large_inverse_transpose(c)[0];
  const Tensor det = as_matrices(call("det", c.arguments.vec())[0]);
  // The last term overflows if det is subnormal.
  if (std::isfinite((inverse.sum() + (det + 4 / det).sum()).item().toDouble())) return {inverse.mul_(det)};
  const Tensor a = c["a"].expand_as(inverse);
  const Tensor singular = has_nonzero(~inverse.isfinite()) & ~has_nonzero(~a.isfinite());
  return {at::where(singular, cofactors_by_svd(at::where(singular, a, 0)), times_determinant(inverse, c))};
}

Stack with_factors(const Tensor& a) {
  const Tensors factors = call("lu", {a});
  return {a, factors[0], factors[1]};
}

Tensor cofactors(Stack operands) {
  const char* name = is_small(operands[0].toTensor()) ? "cofactors" : "large_cofactors";
  return call(name, std::move(operands))[0];
}

Tensor slope_of_det(const Context& c) { return cofactors({c["a"], c["lu"], c["pivots"]}); }

Tensor slope_of_log(const Context& c) {
  return can_fuse({c["a"]}) ? call("inverse_transpose", {c["lu"], c["pivots"]})[0] : call("inv", {c["a"]})[0].mT();
}

template <Tensor (*kSlope)(const Context&)> Derivative from_slope() {
  return {
      {{"a", "lu", "pivots"}},
      [](const Tensors& grads, const Context& c) { return Tensors{chain(as_matrices(grads[0]), kSlope(c))}; },
      [](const Tensors& tangents, const Context& c) { return Tensors{chain(tangents[0], kSlope(c)).sum({-2, -1})}; }};
}

// Cofactors are linear in each row but their own. So they change by the sum, over i, of the cofactors of A with row i
// taken from the direction. That needs no inverse and holds at every order, for n times the work. The Hessian of det is
// symmetric, so both modes take this formula.
Tensors cofactors_change(const Tensors& directions, const Context& c) {
  const Tensor &a = c["a"], is_row = identity(a).to(at::kBool).unsqueeze(-1);
  const Tensor replaced = at::where(is_row, directions[0].unsqueeze(-3), ZeroRule(directions[0], a)(a).unsqueeze(-3));
  return {at::where(is_row, 0, cofactors(with_factors(replaced))).sum(-3)};
}

// The transpose has the same determinant, and LAPACK takes it without a slow transposing copy.
Tensor for_lapack(const Tensor& a) { return less(64, a.sym_size(-1)) ? a.mT() : a; }

// The public slogdet returns the sign first, and the private one its differentiable output.
Function function(const char* name) {
  const auto private_call = [=](const Call& c) { return KernelCall{op_named(name), with_factors(for_lapack(c["a"]))}; };
  return {
      [=](const Call& c) {
        Tensors outputs = private_call(c).outputs();
        std::ranges::reverse(outputs);
        return outputs;
      },
      [=](const Call& c, const Tensor& grad) { return Tensors{for_lapack(private_call(c).gradients(c, grad)[0])}; }};
}

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  const Slot a{"a", "nn"}, det{"det"}, log{"log"}, sign{"sign"}, slope{"slope", "nn"};
  const std::vector<Slot> operands{a, kLu, kPivots};
  const Derivative of_cofactors{{{"a"}}, cofactors_change, cofactors_change};
  define(library, {.name = "det", .operands = operands, .outputs = {det}}, by<Determinant>(),
         from_slope<slope_of_det>());
  define(library, {.name = "slogdet", .operands = operands, .outputs = {log, sign}}, by<LogDeterminant>(),
         from_slope<slope_of_log>());
  define(library, {.name = "cofactors", .operands = operands, .outputs = {slope}}, by<Cofactors>(), of_cofactors);
  // The host asks whether a large matrix is singular.
  define(library, {.name = "large_cofactors", .operands = operands, .outputs = {slope}, .may_wait = true},
         by<Cofactors>(large_cofactors), of_cofactors);
  define(library, {.name = "inverse_transpose", .operands = {kLu, kPivots}, .outputs = {slope}},
         by<InverseTranspose>(large_inverse_transpose));

  define_public(library, {.name = "det", .operands = {a}, .outputs = {det}, .for_complex = "aten::linalg_det"},
                function("det"));
  define_public(library,
                {.name = "slogdet", .operands = {a}, .outputs = {sign, log}, .for_complex = "aten::linalg_slogdet"},
                function("slogdet"));
}

}  // namespace gradops::ops::matrices::determinant
