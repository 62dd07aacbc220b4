// LAPACK stores by columns, so working on transposes gives contiguous results without a copy.
#include "ops/linalg/large.h"

#include <ATen/EmptyTensor.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/eye.h>
#include <ATen/ops/linalg_cholesky_ex.h>
#include <ATen/ops/linalg_det.h>
#include <ATen/ops/linalg_inv_ex.h>
#include <ATen/ops/linalg_lu_factor_ex.h>
#include <ATen/ops/linalg_lu_solve.h>
#include <ATen/ops/linalg_svd.h>
#include <ATen/ops/where.h>

#include "ops/expression.h"
#include "ops/linalg/derivatives.h"

namespace gradops::ops::matrices::large {
namespace {

Tensor as_matrix(const Tensor& numbers) { return numbers.unsqueeze(-1).unsqueeze(-1); }

// Pivots and info, from int32 to a float type or back. A plain loop saves the microseconds that ATen's copy costs.
Tensor convert(const Tensor& whole, at::ScalarType type, c10::IntArrayRef sizes) {
  if (!whole.is_cpu() || !whole.is_contiguous()) return whole.to(type).reshape(sizes);
  Tensor result = at::detail::empty_cpu(sizes, type);
  const auto copy = [&]<class From, class To>(const From* from, To* to) {
    std::transform(from, from + whole.numel(), to, [](From x) { return static_cast<To>(x); });
  };
  if (type == at::kFloat) copy(whole.const_data_ptr<int>(), result.data_ptr<float>());
  if (type == at::kDouble) copy(whole.const_data_ptr<int>(), result.data_ptr<double>());
  if (whole.scalar_type() == at::kFloat) copy(whole.const_data_ptr<float>(), result.data_ptr<int>());
  if (whole.scalar_type() == at::kDouble) copy(whole.const_data_ptr<double>(), result.data_ptr<int>());
  return result;
}

// LAPACK's integers for each matrix of `like`, as a column in its type.
Tensor as_column(const Tensor& whole, const Tensor& like, int64_t rows) {
  c10::DimVector sizes(like.sizes().slice(0, like.dim() - 2));
  sizes.append({rows, 1});
  return convert(whole, like.scalar_type(), sizes);
}

Tensor lu_solve(const Tensor& lu, const Tensor& pivots, const Tensor& b, bool transposed) {
  return at::linalg_lu_solve(lu.mT(), convert(pivots, at::kInt, pivots.sizes().slice(0, pivots.dim() - 1)), b,
                             /*left=*/true, transposed);
}

// U diag(the product of the other singular values) V^T, with the sign of det(U V^T).
Tensor cofactors_by_svd(const Tensor& a) {
  const auto [u, s, vt] = at::linalg_svd(a);
  const Tensor is_own = at::eye(s.size(-1), s.options().dtype(at::kBool));
  const Tensor others = at::where(is_own, 1, s.unsqueeze(-1)).prod(-2, true, at::kDouble).to(s.scalar_type());
  const Tensor signs = as_matrix((at::linalg_det(u) * at::linalg_det(vt)).sign());
  // A row of zeros makes the other rows' cofactors exactly zero, which the zero rule counts on.
  const Tensor is_blank = a.eq(0).all(-1, true);
  return at::where(is_blank.sum(-2, true) > is_blank, 0, (u * others).matmul(vt) * signs);
}

// For a determinant that may itself be out of range. Each pivot is scaled so that the product up to it is near 1.
Tensor times_determinant(const Tensor& x, const Tensors& a_lu_pivots) {
  const auto ldexp = [](const Tensor& y, const Tensor& exponent) {
    return Expression::value("ldexp", {Expression(y), Expression(exponent)}).tensor();
  };
  const Tensor lu = a_lu_pivots[1].clone(), pivots = lu.diagonal(0, -2, -1);
  const Tensor exponents = pivots.abs().log2().nan_to_num(0, 0, 0).cumsum(-1).round();
  pivots.copy_(ldexp(pivots, -exponents.diff(1, -1, exponents.narrow(-1, 0, 1) * 0)));
  const Tensor fraction = call(Algorithm::kDeterminant, {a_lu_pivots[0], lu, a_lu_pivots[2]})[0];
  return ldexp(x * fraction, as_matrix(exponents.select(-1, -1)));
}

}  // namespace

Tensors factor(const Tensors& in) {
  const auto [lu, pivots, info] = at::linalg_lu_factor_ex(in[0]);
  return {lu.mT(), as_column(pivots, lu, lu.size(-1)), as_column(info, lu, 1)};
}

Tensors invert(const Tensors& in) {
  const auto [transposed, info] = at::linalg_inv_ex(in[0].mT());
  return {transposed.mT(), as_column(info, transposed, 1)};
}

Tensors solve(const Tensors& in) {
  Tensors out = factor({in[0]});
  out.insert(out.begin(), lu_solve(out[0], out[1], in[1], false));
  return out;
}

Tensors solve_backward(const Tensors& in) {
  const Tensor& grad = in[2];
  Tensor x = in[3], by_b = lu_solve(in[0], in[1], grad, true);
  if (!zero_rule_is_idle(grad, by_b) || !zero_rule_is_idle(grad, x)) {
    const Tensor live = has_nonzero(grad);
    by_b = at::where(live, by_b, 0);
    x = at::where(live, x, 0);
  }
  if (x.dim() > 2 || by_b.dim() > 2) return {by_b.neg().matmul(x.mT()), by_b};
  return {at::addmm(in[0], by_b, x.t(), /*beta=*/0, /*alpha=*/-1), by_b};
}

Tensors cholesky(const Tensors& in) {
  const auto [upper, info] = at::linalg_cholesky_ex(in[0].mT(), /*upper=*/true);
  if (info.is_cpu() && std::none_of(info.data_ptr<int>(), info.data_ptr<int>() + info.numel(), std::identity())) {
    return {upper.mT(), as_column(info, upper, 1)};
  }
  // LAPACK stops at a NaN, where our kernels carry it through.
  const Tensor has_nan = has_nonzero(in[0].isnan().tril());
  return {at::where(has_nan, math::kNan, upper.mT()), at::where(has_nan, 0, as_matrix(info))};
}

Tensors inverse_transpose(const Tensors& in) {
  return {lu_solve(in[0], in[1], at::eye(in[0].size(-1), in[0].options()).expand_as(in[0]), false).mT()};
}

Tensors cofactors(const Tensors& in) {
  Tensor inverse = inverse_transpose({in[1], in[2]})[0];
  const Tensor det = call(Algorithm::kDeterminant, in)[0];
  // The last term overflows if det is subnormal.
  if (std::isfinite((inverse.sum() + (det + 4 / det).sum()).item().toDouble())) return {inverse.mul_(det)};
  const Tensor a = in[0].expand_as(inverse);
  const Tensor singular = has_nonzero(~inverse.isfinite()) & ~has_nonzero(~a.isfinite());
  return {at::where(singular, cofactors_by_svd(at::where(singular, a, 0)), times_determinant(inverse, in))};
}

}  // namespace gradops::ops::matrices::large
