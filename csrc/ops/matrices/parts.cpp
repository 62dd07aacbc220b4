// Diagonals and triangles. They only move or drop entries, so they need no kernels of their own.
#include <ATen/ops/diagonal_backward.h>

#include "ops/matrices/zero_rule.h"

namespace gradops::ops::matrices::parts {

Function one_triangle(bool upper) {
  return {[=](const Call& c) { return Tensors{triangle(c["x"], upper, c.option("diagonal").toInt())}; },
          [=](const Call& c, const Tensors& grads) {
            const Tensor& grad = grads[0];
            check_grad(c, grad, c["x"].sym_sizes());
            return Tensors{triangle(grad, upper, c.option("diagonal").toInt())};
          }};
}

Tensor diagonal_of(const Call& c, const Tensor& matrix) {
  return matrix.diagonal(c.option("diagonal").toInt()).clone(at::MemoryFormat::Contiguous);
}

Tensor on_diagonal(const Call& c, const Tensor& vector, c10::SymIntArrayRef shape) {
  return at::diagonal_backward_symint(vector, shape, c.option("diagonal").toInt(), 0, 1);
}

Tensors diag(const Call& c) {
  const Tensor& x = c["x"];
  c.require(x.dim() == 1 || x.dim() == 2, 0, "a vector or a matrix");
  if (x.dim() == 2) return {diagonal_of(c, x)};
  const c10::SymInt side = x.sym_size(0) + std::abs(c.option("diagonal").toInt());
  return {on_diagonal(c, x, {side, side})};
}

Tensors diag_backward(const Call& c, const Tensors& grads) {
  const Tensor& grad = grads[0];
  check_grad(c, grad, diag(c)[0].sym_sizes());
  return {c["x"].dim() == 2 ? on_diagonal(c, grad, c["x"].sym_sizes()) : diagonal_of(c, grad)};
}

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  const auto add = [&](const std::string& name, const char* shape, Function function) {
    define_public(library,
                  {.name = name,
                   .operands = {{"x", shape}},
                   .outputs = {{"y"}},
                   .options = "int diagonal=0",
                   .for_complex = "aten::" + name},
                  std::move(function));
  };
  add("diag", nullptr, {diag, diag_backward});
  add("tril", "nk", one_triangle(false));
  add("triu", "nk", one_triangle(true));
}

}  // namespace gradops::ops::matrices::parts
