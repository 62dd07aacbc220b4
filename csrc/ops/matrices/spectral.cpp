#include "ops/matrices/spectral.h"

#include <ATen/ops/linalg_eigh.h>
#include <ATen/ops/linalg_svd.h>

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

Tensors eigh_in_aten(const Tensor& a) {
  const FiniteMatrices given(a.tril());
  const auto [values, vectors] = at::linalg_eigh(given.finite);
  return {given.vectors(values), given.matrices(vectors)};
}

Tensors svd_in_aten(const Tensor& a, bool is_full) {
  const FiniteMatrices given(a);
  const auto [u, values, vh] = at::linalg_svd(given.finite, is_full);
  return {given.vectors(values), given.matrices(u), given.matrices(vh)};
}

Gaps::Gaps(const Tensor& values, int sign)
    : gaps_([=] {
        const Tensor gaps = values.unsqueeze(-2).add(values.unsqueeze(-1), sign);
        return at::where(identity(gaps).ne(0), math::kInfinity, gaps);
      }),
      inverse_(1 / gaps_) {}

pointwise::Expression Gaps::of_gradient(const pointwise::Expression& x, const Tensor& uses) const {
  if (x.is_zero()) return x;
  const Tensor is_lost = (uses.unsqueeze(-1) | uses.unsqueeze(-2)) & gaps_.tensor().eq(0);
  return of_tangent(select(pointwise::Expression(is_lost), math::kNan, x));
}

bool can_fuse_small(const Tensors& grads, const Tensor& output) {
  return can_fuse({output}) && is_small(output) &&
         std::ranges::all_of(grads, [](const Tensor& grad) { return !grad.defined() || can_fuse({grad}); });
}

Stack with_flags(const Tensors& grads, const Tensors& outputs) {
  Stack arguments;
  for (size_t k = 0; k < grads.size(); ++k) arguments.emplace_back(grads[k].defined() ? grads[k] : outputs[k]);
  arguments.insert(arguments.end(), outputs.begin(), outputs.end());
  for (const Tensor& grad : grads) arguments.emplace_back(grad.defined());
  return arguments;
}

}  // namespace gradops::ops::matrices
