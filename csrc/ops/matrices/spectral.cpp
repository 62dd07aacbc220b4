#include "ops/matrices/spectral.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/linalg_eigh.h>
#include <ATen/ops/linalg_eigvalsh.h>
#include <ATen/ops/linalg_svd.h>
#include <ATen/ops/linalg_vector_norm.h>

namespace gradops::ops::matrices {

FiniteMatrices::FiniteMatrices(const Tensor& a) : finite(a) {
  if (a.is_cpu() && std::isfinite(a.sum().item<double>())) return;
  is_bad_ = has_nonzero(a.isfinite().logical_not());
  finite = a.masked_fill(is_bad_, 0);
}

Tensor FiniteMatrices::matrices(const Tensor& result) const {
  return is_bad_.defined() ? result.masked_fill(is_bad_, math::kNan) : result;
}

Tensor FiniteMatrices::vectors(const Tensor& result) const {
  return is_bad_.defined() ? result.masked_fill(is_bad_.squeeze(-1), math::kNan) : result;
}

// LAPACK rescales a tiny or huge matrix itself. cuSOLVER does not, and its squares overflow or underflow. From 2^-32 to
// 2^32 even a squared rounding error is normal in float32, so such a matrix is left unscaled.
struct UnitScale {
  explicit UnitScale(const Tensor& a) : scaled(a) {
    if (a.is_cpu() || a.numel() == 0) return;
    largest = at::linalg_vector_norm(a, math::kInfinity, at::IntArrayRef{-2, -1}, true);
    largest.masked_fill_(largest.log2().nan_to_num_(0, 0, 0).abs_().le(32), 1);
    scaled = a / largest;
  }
  Tensor unscaled(const Tensor& values) const { return largest.defined() ? values * largest.squeeze(-1) : values; }

  Tensor scaled, largest;
};

// Tests V^T V x = x for one probe vector x. Rounding errors reach about n eps, well below the tolerance.
static bool are_orthonormal(const Tensor& vectors) {
  const int64_t n = vectors.size(-1);
  const Tensor probe = at::arange(1, n + 1, vectors.options()).sin_();
  const Tensor error = (vectors * (vectors * probe).sum(-1, true)).sum(-2).sub_(probe).abs_();
  const double eps = vectors.scalar_type() == at::kDouble ? 0x1p-52 : 0x1p-23;
  return error.le(64 * eps * static_cast<double>(n)).all().item<bool>();
}

Tensors checked_eigh(const Tensor& a, std::string_view triangle) {
  const UnitScale unit(a.is_cpu() ? a : triangle == "U" || triangle == "u" ? a.triu() : a.tril());
  auto [values, vectors] = at::linalg_eigh(unit.scaled, triangle);
  // cuSOLVER can fail silently at a low rank, as for a 17 x 17 matrix of ones.
  if (a.is_cuda() && !are_orthonormal(vectors) && unit.scaled.isfinite().all().item<bool>()) {
    const auto [own_values, own_vectors] = at::linalg_eigh(unit.scaled.cpu(), triangle);
    values.copy_(own_values), vectors.copy_(own_vectors);
  }
  return {unit.unscaled(values), vectors};
}

Tensors eigh_in_aten(const Tensor& a) {
  const FiniteMatrices given(a.tril());
  const Tensors factors = checked_eigh(given.finite, "L");
  return {given.vectors(factors[0]), given.matrices(factors[1])};
}

Tensor eigvalsh_in_aten(const Tensor& a) {
  const FiniteMatrices given(a.tril());
  const UnitScale unit(given.finite);
  return given.vectors(unit.unscaled(at::linalg_eigvalsh(unit.scaled)));
}

Tensors svd_in_aten(const Tensor& a, bool is_full) {
  const FiniteMatrices given(a);
  const auto [u, values, vh] = at::linalg_svd(given.finite, is_full);
  return {given.vectors(values), given.matrices(u), given.matrices(vh)};
}

Tensor on_diagonal(const Tensor& values, const Tensor& like) {
  return is_final_on_cpu(values) ? values.diag_embed() : chain(identity(like), values.unsqueeze(-2));
}

// Fast paths for a final backward pass, without which a large matrix would be slower than in torch.
Gaps::Gaps(const Tensor& values, int sign) : is_final_on_cpu_(is_final_on_cpu(values)) {
  gaps_ = values.unsqueeze(-2).add(values.unsqueeze(-1), sign);
  if (is_final_on_cpu_) {
    gaps_.diagonal(0, -2, -1).fill_(math::kInfinity);
  } else {
    gaps_ = at::where(identity(gaps_).ne(0), math::kInfinity, gaps_);
  }
}

Expression Gaps::of_gradient(const Expression& x, const Expression& uses) const {
  if (is_final_on_cpu_ && gaps_.numel() > 0 && gaps_.abs().min().item<double>() > 0) return x / Expression(gaps_);
  const Tensor is_lost = (uses.tensor().unsqueeze(-1) | uses.tensor().unsqueeze(-2)) & gaps_.eq(0);
  return of_tangent(select(Expression(is_lost), math::kNan, x));
}

Expression columns_in_use(const Tensor& first, const Tensor& second) {
  const auto of_one = [](const Tensor& x) { return x.ne(0).any(-2); };
  return Expression([=] {
    return first.defined() && second.defined() ? of_one(first) | of_one(second)
                                               : of_one(first.defined() ? first : second);
  });
}

bool is_small_final_backward(const Tensors& grads, const Tensor& output) {
  return is_final_backward({output}) && is_small(output) &&
         std::ranges::all_of(grads, [](const Tensor& grad) { return !grad.defined() || is_final_backward({grad}); });
}

Stack with_flags(const Tensors& grads, const Tensors& outputs) {
  Stack arguments;
  for (size_t k = 0; k < grads.size(); ++k) arguments.emplace_back(grads[k].defined() ? grads[k] : outputs[k]);
  arguments.insert(arguments.end(), outputs.begin(), outputs.end());
  for (const Tensor& grad : grads) arguments.emplace_back(grad.defined());
  return arguments;
}

}  // namespace gradops::ops::matrices
