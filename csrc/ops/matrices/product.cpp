// The matrix product.
#include "ops/matrices/product.h"

#include <ATen/ops/_unsafe_view.h>
#include <ATen/ops/matmul_native.h>

#include "ops/autograd/modes.h"

namespace gradops::ops::matrices::product {

Tensors large(const Call& call) {
  const Tensor result = at::native::matmul(call["a"], call["b"]);  // so that a dispatch mode sees mm or bmm
  const int64_t guarded = call.option("direction").toInt();
  if (guarded != 1 && guarded != 2) return {result};
  const Tensor& direction = call.operand(guarded - 1);
  if (zero_rule_is_idle(direction, call.operand(2 - guarded))) return {result};
  return {result.masked_fill_(has_nonzero(direction).logical_not(), 0)};
}

// Whether the operand is one large matrix that a whole batch shares.
bool is_shared(size_t operand, const Tensor& grad, const Tensor& other, const Context& c) {
  return c.shape_of && c.shape_of(operand).size() == 2 && grad.dim() > 2 && !(is_small(grad) && is_small(other));
}

// The sum of factor^T direction over a batch, as one product and so with no temporary.
Tensor summed_product(const Tensor& factor, const Tensor& direction) {
  return times_direction(ZeroRule(direction, factor)(factor).flatten(0, -2).mT(), direction.flatten(0, -2));
}

// In x x^T, autograd adds one gradient to the transpose of the other. For small matrices that takes longer than both
// products, unless the two then have one layout.
bool is_transposed_twin(size_t operand, const Context& c) {
  if (!c.wants(0) || !c.wants(1)) return false;
  const Tensor &x = c[operand ? "b" : "a"], &other = c[operand ? "a" : "b"];
  const bool are_twins = is_compiling() || (is_plain(x) && is_plain(other) && x.is_alias_of(other));
  return are_twins && is_small(x) && !x.is_contiguous_or_false() && x.mT().is_contiguous_or_false();
}

Tensors backward(const Tensors& grads, const Context& c) {
  const Tensor& grad = grads[0];
  Tensors results(2);
  if (c.wants(0)) {
    const Tensor& b = c["b"];
    results[0] = is_shared(0, grad, b, c)   ? summed_product(b.mT(), grad.mT()).mT()
                 : is_transposed_twin(0, c) ? times_direction(b, grad.mT()).mT()
                                            : direction_times(grad, b.mT());
  }
  if (c.wants(1)) {
    const Tensor& a = c["a"];
    results[1] = is_shared(1, grad, a, c)   ? summed_product(a, grad)
                 : is_transposed_twin(1, c) ? direction_times(grad.mT(), a).mT()
                                            : times_direction(a.mT(), grad);
  }
  return results;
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

Tensors forward(const Call& given) {
  if (!at::isFloatingType(given.type)) return {given["a"].matmul(given["b"])};
  const Factors x(given);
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

// FLOP counters and checkpoint policies recognise only torch's own matmul ops.
Tensor for_modes(const Call& call) {
  check_shapes(call);
  const FullPrecision guard;
  return large(call)[0].contiguous();
}

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  define(library,
         {.name = "matmul",
          .operands = {{"a", "mk"}, {"b", "kn"}},
          .outputs = {{"product", "mn"}},
          .options = "int direction=0",
          .for_modes = for_modes},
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
