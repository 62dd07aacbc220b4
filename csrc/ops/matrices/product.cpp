// The matrix product.
#include "ops/matrices/product.h"

#include <ATen/ops/_unsafe_view.h>

namespace gradops::ops::matrices::product {

Tensors large(const Call& call) {
  const Tensor result = call["a"].matmul(call["b"]);
  const int64_t guarded = call.option("direction").toInt();
  if (guarded != 1 && guarded != 2) return {result};
  const Tensor& direction = call.operand(guarded - 1);
  if (zero_rule_is_idle(direction, call.operand(2 - guarded))) return {result};
  return {result.masked_fill_(has_nonzero(direction).logical_not(), 0)};
}

Tensors backward(const Tensors& grads, const Context& c) {
  return {c.wants(0) ? direction_times(grads[0], c["b"].mT()) : Tensor(),
          c.wants(1) ? times_direction(c["a"].mT(), grads[0]) : Tensor()};
}

Tensors tangent(const Tensors& tangents, const Context& c) {
  if (!c.wants(0)) return {times_direction(c["a"], tangents[1])};
  const Tensor first = direction_times(tangents[0], c["b"]);
  return {c.wants(1) ? first + times_direction(c["a"], tangents[1]) : first};
}

// As in torch, a vector is a row on the left and a column on the right, and the result lacks that dimension.
struct Factors {
  explicit Factors(const Call& call) : a(call["a"]), b(call["b"]), is_row(a.dim() == 1), is_column(b.dim() == 1) {
    for (size_t k = 0; k < 2; ++k) call.require(call.operand(k).dim() > 0, k, "a vector, a matrix or a batch of them");
    if (is_row) a = a.unsqueeze(0);
    if (is_column) b = b.unsqueeze(1);
    const Stack arguments{a, b, 0};
    shape = op_named("matmul").lay_out(Call(op_named("matmul"), arguments))[0].sizes;
    if (is_row) shape.erase(shape.end() - 2);
    if (is_column) shape.pop_back();
  }

  Tensor a, b;
  bool is_row, is_column;
  c10::SymDimVector shape;
};

// torch folds a batch times one large matrix into one product, which saves that matrix's gradient a temporary.
Tensors forward(const Call& given) {
  if (!at::isFloatingType(given.type)) return {given["a"].matmul(given["b"])};
  const Factors x(given);
  const bool may_fold = (x.a.dim() == 2) != (x.b.dim() == 2) && !(is_small(x.a) && is_small(x.b));
  if (may_fold) return {given["a"].matmul(given["b"])};
  const Tensor result = call("matmul", {x.a, x.b, 0})[0];
  return {x.is_row || x.is_column ? at::_unsafe_view_symint(result, x.shape) : result};
}

Tensors public_backward(const Call& given, const Tensors& grads) {
  const Tensor& grad = grads[0];
  const Factors x(given);
  check_grad(given, grad, x.shape);
  const Tensor with_column = x.is_column ? grad.unsqueeze(-1) : grad;
  const Tensors gradients =
      KernelCall{op_named("matmul"), {x.a, x.b}}.gradients(given, {x.is_row ? with_column.unsqueeze(-2) : with_column});
  return {gradients[0], x.is_column ? gradients[1].squeeze(-1) : gradients[1]};
}

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  define(library,
         {.name = "matmul",
          .operands = {{"a", "mk"}, {"b", "kn"}},
          .outputs = {{"product", "mn"}},
          .options = "int direction=0"},
         by<kernels::matrices::Product>(large), {{{"b"}, {"a"}}, backward, tangent});
  define_public(library,
                {.name = "matmul",
                 .operands = {{"a", nullptr}, {"b", nullptr}},
                 .outputs = {{"product"}},
                 .autocast = Autocast::kLowerPrecision,
                 .for_complex = "aten::matmul",
                 .keeps_integers = true},
                {forward, public_backward});
}

}  // namespace gradops::ops::matrices::product
