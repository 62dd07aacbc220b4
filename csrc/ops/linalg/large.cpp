// LAPACK stores by columns, so working on transposes gives contiguous results without a copy.
#include "ops/linalg/large.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/eye.h>
#include <ATen/ops/linalg_cholesky_ex.h>
#include <ATen/ops/linalg_det.h>
#include <ATen/ops/linalg_inv_ex.h>
#include <ATen/ops/linalg_lu_factor_ex.h>
#include <ATen/ops/linalg_lu_solve.h>
#include <ATen/ops/linalg_svd.h>
#include <ATen/ops/where.h>

#include "ops/linalg/derivatives.h"

namespace gradops::ops::matrices::large {
namespace {

Tensor as_matrix(const Tensor& numbers) { return numbers.unsqueeze(-1).unsqueeze(-1); }

Tensor lu_solve(const Tensor& lu, const Tensor& pivots, const Tensor& b, bool transposed) {
  return at::linalg_lu_solve(lu.mT(), pivots.squeeze(-1).to(at::kInt), b, /*left=*/true, transposed);
}

// U diag(the product of the other singular values) V^T, with the sign of det(U V^T).
Tensor cofactors_by_svd(const Tensor& a) {
  const auto [u, s, vt] = at::linalg_svd(a);
  const Tensor is_own = at::eye(s.size(-1), s.options().dtype(at::kBool));
  const Tensor others = at::where(is_own, 1, s.unsqueeze(-1)).prod(-2, true);
  return (u * others).matmul(vt) * as_matrix((at::linalg_det(u) * at::linalg_det(vt)).sign());
}

}  // namespace

Tensors factor(const Tensors& in) {
  const auto [lu, pivots, info] = at::linalg_lu_factor_ex(in[0]);
  return {lu.mT(), pivots.unsqueeze(-1), as_matrix(info)};
}

Tensors invert(const Tensors& in) {
  const auto [transposed, info] = at::linalg_inv_ex(in[0].mT());
  return {transposed.mT(), as_matrix(info)};
}

Tensors solve(const Tensors& in) {
  Tensors out = factor({in[0]});
  out.insert(out.begin(), lu_solve(out[0], out[1], in[1], false));
  return out;
}

Tensors solve_backward(const Tensors& in) {
  const Tensor &grad = in[2], &x = in[3];
  Tensor by_b = lu_solve(in[0], in[1], grad, true);
  if (by_b.is_cpu() && std::isfinite((by_b.sum() + x.sum()).item().toDouble()))
    return {by_b.neg().matmul(x.mT()), by_b};
  const Tensor live = is_nonzero(grad);  // the zero rule
  by_b = at::where(live, by_b, 0);
  return {by_b.neg().matmul(at::where(live, x, 0).mT()), by_b};
}

Tensors cholesky(const Tensors& in) {
  const auto [upper, info] = at::linalg_cholesky_ex(in[0].mT(), /*upper=*/true);
  if (info.is_cpu() && !info.any().item().toBool()) return {upper.mT(), as_matrix(info)};
  // LAPACK stops at a NaN, where our kernels carry it through.
  const Tensor has_nan = is_nonzero(in[0].isnan().tril());
  return {at::where(has_nan, math::kNan, upper.mT()), at::where(has_nan, 0, as_matrix(info))};
}

Tensors inverse_transpose(const Tensors& in) {
  return {lu_solve(in[0], in[1], at::eye(in[0].size(-1), in[0].options()).expand_as(in[0]), false).mT()};
}

Tensors cofactors(const Tensors& in) {
  Tensor result = inverse_transpose({in[1], in[2]})[0].mul_(call(Algorithm::kDeterminant, in)[0]);
  if (std::isfinite(result.sum().item().toDouble())) return {result};
  const Tensor a = in[0].expand_as(result);
  const Tensor singular = is_nonzero(~result.isfinite()) & ~is_nonzero(~a.isfinite());
  return {at::where(singular, cofactors_by_svd(at::where(singular, a, 0)), result)};
}

}  // namespace gradops::ops::matrices::large
