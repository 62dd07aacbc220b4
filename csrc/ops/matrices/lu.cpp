// LU factors. They have no derivative: the ops that use them also take the matrix, and differentiate through that.
#include "ops/matrices/lu.h"

#include <ATen/ops/linalg_lu_factor_ex.h>
#include <ATen/ops/linalg_lu_solve.h>

#include "ops/matrices/zero_rule.h"
#include "ops/pointwise/expression.h"

namespace gradops::ops::matrices {
namespace {

using kernels::matrices::kLevelRatio;
using kernels::matrices::kModerate;

// CPU only: a [..., 1, 1] mask of the matrices whose pivots suggest bad scaling. Undefined if there are none.
template <class T> Tensor find_suspects(const Tensor& lu) {
  const int64_t n = lu.size(-1);
  const Tensor entries = lu.dim() == 2 ? lu : lu.diagonal(0, -2, -1).contiguous();
  const int64_t step = lu.dim() == 2 ? lu.stride(0) + lu.stride(1) : 1, count = lu.numel() / (n * n);
  Tensor suspects;
  for (int64_t matrix = 0; matrix < count; ++matrix) {
    kernels::matrices::Extremes<math::Number<T>> diagonal;
    for (int64_t k = 0; k < n; ++k) diagonal.add(std::abs(entries.const_data_ptr<T>()[(matrix * n + k) * step]));
    if (all(diagonal.are_level())) continue;
    if (!suspects.defined()) suspects = entries.new_zeros(lu.sizes().slice(0, lu.dim() - 2), at::kBool);
    suspects.mutable_data_ptr<bool>()[matrix] = true;
  }
  return suspects.defined() ? as_matrices(suspects) : suspects;
}

// For each column: the min and the max, over its non-zero entries, of the entry's exponent minus `of_rows`.
std::pair<Tensor, Tensor> exponent_ranges(const Tensor& x, const Tensor& of_rows) {
  const Tensor exponents = x.abs().log2().floor() - of_rows;
  return {exponents.masked_fill(x == 0, INFINITY).amin(-2, true).nan_to_num(0, 0, 0),
          exponents.amax(-2, true).nan_to_num(0, 0, 0)};
}

int bias_of(const Tensor& x) {
  return x.scalar_type() == at::kDouble ? math::Format<double>::bias : math::Format<float>::bias;
}

Tensors factors_of(const Tensor& a) {
  const auto [lu, pivots, info] = at::linalg_lu_factor_ex(a);
  return {lu, pivots, info};
}

Tensors factor_large(const Call& call) { return LargeLu::computed(call, call["a"]).stored; }

}  // namespace

Tensor times_power_of_two(const Tensor& x, const Tensor& exponent) {
  using pointwise::Expression;
  return Expression::value("ldexp", {Expression(x), Expression(exponent)}).tensor();
}

LargeLu::LargeLu(const Call& call, const Tensor& a, Tensors given) : stored(std::move(given)) {
  const bool is_on_gpu = !a.is_cpu() && a.numel() > 0;
  if (is_on_gpu) choose_scaling(call, a, {});
  if (stored.empty()) stored = factors_of(scaled(a));
  lu_ = stored[0], pivots_ = stored[1];
  if (is_on_gpu || lu_.numel() == 0) return;
  const Tensor suspects = a.scalar_type() == at::kDouble ? find_suspects<double>(lu_) : find_suspects<float>(lu_);
  if (suspects.defined()) choose_scaling(call, a, suspects);
  if (!is_scaled()) return;
  const Tensors again = factors_of(scaled(a));
  lu_ = again[0], pivots_ = again[1];
  if (stored.size() > 2) stored[2] = again[2];
}

Tensor LargeLu::scaled(const Tensor& a) const {
  return is_scaled() ? times_power_of_two(a, -of_rows_ - of_columns_.mT()) : a;
}

void LargeLu::choose_scaling(const Call& call, const Tensor& a, const Tensor& suspects) {
  const Tensor sizes = a.abs(), rows = sizes.amax(-1, true), columns = sizes.amax(-2, true);
  const Tensor least = rows.amin(-2, true), most = rows.amax(-2, true), is_uneven = most > least * kLevelRatio;
  const double moderate = a.scalar_type() == at::kDouble ? kModerate<double> : kModerate<float>;
  Tensor chosen =
      (most < INFINITY) & (is_uneven | (most > moderate) | (least.minimum(columns.amin(-1, true)) < 1 / moderate));
  if (suspects.defined()) chosen = chosen & suspects;
  if ((a.is_cpu() || call.op.may_wait) && !chosen.any().item().toBool()) return;
  const Tensor of_rows = at::where(is_uneven, rows, most).log2().floor().nan_to_num(0, 0, 0);
  const auto [bottom, top] = exponent_ranges(a, of_rows);
  chosen = chosen & ((top - bottom).amax(-1, true) < bias_of(a) - 1);
  of_rows_ = of_rows * chosen;
  of_columns_ = top.mT() * chosen;
}

Tensor LargeLu::solve(const Tensor& b, bool transposed) const {
  if (!is_scaled()) return at::linalg_lu_solve(lu_, pivots_, b, /*left=*/true, transposed);
  const Tensor &before = transposed ? of_columns_ : of_rows_, &after = transposed ? of_rows_ : of_columns_;
  const auto [bottom, top] = exponent_ranges(b, before);
  const Tensor centres = ((top + bottom) / 2).floor().maximum(top - (bias_of(b) - 1));
  const Tensor x = at::linalg_lu_solve(lu_, pivots_, times_power_of_two(b, -before - centres), true, transposed);
  return times_power_of_two(x, centres - after);
}

Tensor LargeLu::inverse() const {
  // Solve in place: LAPACK needs no copy of a column-major right-hand side.
  Tensor x = lu_.new_zeros(lu_.sizes()).mT();
  x.diagonal(0, -2, -1).fill_(1);
  at::linalg_lu_solve_out(x, lu_, pivots_, x);
  return is_scaled() ? times_power_of_two(x, -of_columns_ - of_rows_.mT()) : x;
}

std::pair<Tensor, Tensor> LargeLu::determinant() const {
  const Tensors parts = call("det_parts", {lu_, pivots_});
  return {parts[0], is_scaled() ? parts[1] + (of_rows_ + of_columns_).sum({-2, -1}) : parts[1]};
}

Tensor LargeLu::cofactors() const {
  LargeLu of_scaled = *this;
  of_scaled.of_rows_.reset();
  const auto [fraction, exponent] = determinant();
  const Tensor whole = as_matrices(exponent);
  return times_power_of_two(of_scaled.inverse().mT() * as_matrices(fraction),
                            is_scaled() ? whole - of_rows_ - of_columns_.mT() : whole);
}

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  define(library, {.name = "lu", .operands = {{"a", "nn"}}, .outputs = {kLu, kPivots, kInfo}},
         by<kernels::matrices::Factor>(factor_large));
  define(library, {.name = "det_parts", .operands = {kLu, kPivots}, .outputs = {{"fraction"}, {"exponent"}}},
         by<kernels::matrices::DeterminantParts>());
}

}  // namespace gradops::ops::matrices
