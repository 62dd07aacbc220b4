// The routes of linear algebra. torch stores these results by columns.
#include <ATen/ExpandUtils.h>
#include <ATen/ops/_linalg_check_errors.h>

#include "ops/matrices/solve.h"
#include "ops/patch/routes/route.h"

namespace gradops::ops::patch {
namespace {

// A larger matrix would only go back to torch's LAPACK. Asking a symbolic size would bind an exported program to the
// answer.
bool takes_square(const Request& r, bool has_single_backward = false) {
  const Tensor& a = r.tensor(0);
  const IValue checks = r.find("check_errors");
  return is_full_precision(a) && a.dim() >= 2 && !TORCH_STATICALLY_KNOWN_TRUE(a.sym_size(-1).sym_ne(a.sym_size(-2))) &&
         !(checks.isBool() && checks.toBool()) &&
         (r.settings.is_named ||
          (has_single_backward && r.is_differentiated && r.is_ordinary && matrices::suits_single_kernel(a)) ||
          !TORCH_STATICALLY_KNOWN_TRUE(a.sym_size(-1).sym_gt(kernels::matrices::kLargestSize)));
}

Tensors inverse(const Request& r) {
  return takes_square(r) ? matrices::call("inv", {r.tensor(0), /*by_columns=*/true}) : declined();
}

// Where b has the larger batch, torch factors a once, and saves those factors alone.
Tensors solve(const Request& r) {
  const Tensor &a = r.tensor(0), &b = r.tensor(1);
  if (!takes_square(r) || !r.find("left").toBool() || a.dtype() != b.dtype() || b.dim() == 0) return declined();
  const std::string name = matrices::solve::op_for(a, b);
  const c10::SymIntArrayRef batch_of_b = b.sym_sizes().slice(0, b.dim() - matrices::solve::rank_of(b, a));
  if (!at::is_expandable_to(batch_of_b, a.sym_sizes().slice(0, a.dim() - 2))) return declined();
  return matrices::call(name, {a, b, /*by_columns=*/true});
}

Tensors cholesky(const Request& r) {
  if (!takes_square(r, /*has_single_backward=*/true)) return declined();
  return matrices::call("cholesky", {r.tensor(0), r.find("upper"), /*fails_as_torch=*/true, /*by_columns=*/true});
}

Tensors cholesky_or_raise(const Request& r) {
  const Tensors results = cholesky(r);
  if (results.empty()) return declined();
  at::_linalg_check_errors(results[1], "cholesky", r.tensor(0).dim() == 2);
  return {results[0]};
}

Tensors cholesky_solve(const Request& r) {
  const Tensor &b = r.tensor(0), &factor = r.tensor(1);
  if (!r.is_ordinary || !b.is_cpu() || !is_full_precision(b) || b.dtype() != factor.dtype() || b.dim() < 2 ||
      b.dim() != factor.dim() || b.numel() == 0 || factor.size(-2) != factor.size(-1) ||
      b.size(-1) > std::min<int64_t>(b.size(-2), 16) ||
      b.sizes().slice(0, b.dim() - 1) != factor.sizes().slice(0, b.dim() - 1) ||
      !(matrices::is_small(factor) || matrices::suits_single_kernel(factor)))
    return declined();
  const Tensor lower = r.arguments[2].toBool() ? factor.mT() : factor;
  return matrices::call("cholesky_solve", {kFactorIsTriangular && r.is_differentiated ? lower.tril() : lower, b});
}

// torch's op also returns the LU factors and the pivots, and puts a sign before its logarithm.
Tensors with_factors(const Request& r, const char* name) {
  const Tensors factors = matrices::call("lu", {r.tensor(0)});
  Tensors results = matrices::call(name, {r.tensor(0), factors[0], factors[1]});
  std::ranges::reverse(results);
  results.append({factors[0], factors[1]});
  return results;
}

Tensors det(const Request& r) { return takes_square(r) ? with_factors(r, "det") : declined(); }
Tensors slogdet(const Request& r) { return takes_square(r) ? with_factors(r, "slogdet") : declined(); }

// In a half type the op would save float32 copies. A compiler, which traces with subclasses, can fuse torch's op.
Tensors cross(const Request& r) {
  const Tensor &x = r.tensor(0), &y = r.tensor(1);
  if (x.dim() != y.dim() || x.dtype() != y.dtype() || !is_full_precision(x)) return declined();
  if (x.key_set().has(c10::DispatchKey::Python) && !r.settings.is_named) return declined();
  return call_public("gradops::cross", r.arguments.vec());
}

Tensors cdist(const Request& r) {
  const Tensor &x = r.tensor(0), &y = r.tensor(1);
  const IValue& mode = r.arguments[3];
  const bool is_usual = r.arguments[2].toDouble() == 2 && (mode.isNone() || (mode.toInt() >= 0 && mode.toInt() <= 2));
  return is_usual && is_full_precision(x) && x.dtype() == y.dtype() ? call_public("gradops::cdist", {x, y})
                                                                    : declined();
}

Tensors tril(const Request& r) {
  return r.arguments[1].isInt() ? call_public("gradops::tril", r.arguments.vec()) : declined();
}
Tensors triu(const Request& r) {
  return r.arguments[1].isInt() ? call_public("gradops::triu", r.arguments.vec()) : declined();
}
Tensors trace(const Request& r) {
  return r.tensor(0).dim() == 2 ? call_public("gradops::trace", {r.private_copy(r.tensor(0))}) : declined();
}

}  // namespace

void add_matrix_routes(Table& table) {
  table.add({"mm", "addmm"}, {}, nullptr);  // intercept/products.cpp takes these
  table.add({"inv", "inverse linalg_inv linalg_inv_ex"}, {"linalg_inv_ex"}, inverse);
  table.add({"solve", "linalg_solve linalg_solve_ex"}, {"_linalg_solve_ex"}, solve);
  table.add({"cholesky", "linalg_cholesky linalg_cholesky_ex"}, {"linalg_cholesky_ex"}, cholesky);
  table.add_more({"cholesky"}, cholesky_or_raise);
  table.add({"cholesky_solve"}, {"cholesky_solve"}, cholesky_solve);
  table.add({"det", "linalg_det"}, {"_linalg_det"}, det);
  table.add({"slogdet", "linalg_slogdet logdet"}, {"_linalg_slogdet"}, slogdet);
  table.add({"cross", "linalg_cross"}, {"linalg_cross"}, cross);
  table.add({"cdist"}, {"cdist"}, cdist);

  const auto on_request = [](const char* name) { return RoutedOp{.name = name, .is_only_on_request = true}; };
  table.add(on_request("diag"), {}, nullptr);  // ours is made of the same ops as torch's
  table.add(on_request("tril"), {"tril"}, tril, Changes::kGradients);
  table.add(on_request("triu"), {"triu"}, triu, Changes::kGradients);
  table.add(on_request("trace"), {"trace"}, trace);
}

}  // namespace gradops::ops::patch
