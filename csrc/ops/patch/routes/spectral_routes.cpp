// The routes of the factorisations and of small products. torch finds the vectors, so that they keep their signs.
#include "ops/matrices/zero_rule.h"
#include "ops/patch/routes/gpu_classes.h"

namespace gradops::ops::patch {
namespace {

bool takes_matrices(const Tensor& a) { return is_full_precision(a) && a.dim() >= 2; }

// Asking a symbolic size would bind an exported program to the answer.
bool is_known_under(const c10::SymInt& size, int64_t limit) { return TORCH_STATICALLY_KNOWN_TRUE(size.sym_lt(limit)); }
bool is_known_small(const Tensor& a) {
  return is_known_under(a.sym_size(-2).max(a.sym_size(-1)), kernels::matrices::kLargestSize + 1);
}

Tensors eigh(const Request& r) {
  if (!takes_matrices(r.tensor(0)) || !r.find("compute_v").toBool()) return declined();
  return matrices::call("eigh_of_torch", {r.tensor(0), r.find("UPLO")});
}

// cuSOLVER gives vh by rows.
Tensors svd(const Request& r) {
  if (!takes_matrices(r.tensor(0)) || !r.find("compute_uv").toBool() || !r.find("driver").isNone()) return declined();
  const Tensors results = matrices::call("svd_of_torch", {r.tensor(0), r.find("full_matrices")});
  return {results[1], results[0], r.tensor(0).is_cuda() ? results[2].contiguous() : results[2]};
}

// A model may count on torch's error for a matrix that is not finite.
Tensors values_by(const char* op, const Request& r, Stack arguments) {
  const Tensor& a = r.tensor(0);
  if (!takes_matrices(a) || !is_known_small(a)) return declined();
  // A register costs the same with one matrix as with many. Only the fused backward pass makes up for that.
  const bool is_few = is_known_under(a.sym_numel() - 4 * a.sym_size(-2) * a.sym_size(-1), 0);
  if (is_few && !is_on_gpu(a) && !r.is_differentiated && !r.settings.is_named) return declined();
  const Tensors values = call_public(op, std::move(arguments));
  if (r.is_ordinary && a.is_cpu() && std::isnan(values[0].detach().sum().item<double>())) return declined();
  return values;
}

Tensors eigvalsh(const Request& r) { return values_by("gradops::eigvalsh", r, r.arguments.vec()); }
Tensors svdvals(const Request& r) {
  return r.find("driver").isNone() ? values_by("gradops::svdvals", r, {r.tensor(0)}) : declined();
}

Tensors bmm(const Request& r) {
  const Tensor &a = r.tensor(0), &b = r.tensor(1);
  if (!takes_matrices(a) || a.dtype() != b.dtype() || a.dim() != 3 || b.dim() != 3 || !is_known_small(a) ||
      !is_known_small(b) || !TORCH_STATICALLY_KNOWN_TRUE(a.sym_size(0).sym_eq(b.sym_size(0))))
    return declined();
  // Under 4096 products the call costs more than it saves, and BLAS is as quick on the largest matrices.
  const c10::SymInt products = a.sym_size(1) * a.sym_size(2) * b.sym_size(2);
  const bool gains = !is_known_under(a.sym_size(0), 32) && !is_known_under(a.sym_size(0) * products, 4096) &&
                     is_known_under(products * a.element_size(), 8192);
  if (!gains && !is_on_gpu(a) && !r.settings.is_named) return declined();
  return matrices::call("matmul", {a, b, 0});
}

}  // namespace

void add_spectral_routes(Table& table) {
  table.add({"eigh", "linalg_eigh"}, {"_linalg_eigh"}, eigh, Changes::kGradients);
  table.add({"svd", "linalg_svd"}, {"_linalg_svd"}, svd, Changes::kGradients);
  table.add({"eigvalsh"}, {"linalg_eigvalsh"}, eigvalsh);
  table.add({"svdvals"}, {"linalg_svdvals"}, svdvals);
  table.add({"matmul", "linalg_matmul bmm"}, {"bmm"}, bmm);
}

}  // namespace gradops::ops::patch
