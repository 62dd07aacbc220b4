// The cross product.
#include "ops/matrices/zero_rule.h"

namespace gradops::ops::matrices::cross {

using namespace kernels::matrices;

// direction x v under the zero rule, or v x direction
Tensor change(const Tensor& direction, const Tensor& v, bool reversed) {
  if (is_final_backward({direction, v})) return call("cross_backward", {direction, v, reversed})[0];
  const Tensor finite = ZeroRule(direction.unsqueeze(-1), v.unsqueeze(-1))(v.unsqueeze(-1)).squeeze(-1);
  return call("cross", reversed ? Stack{finite, direction} : Stack{direction, finite})[0];
}

Tensors backward(const Tensors& grads, const Context& c) {
  return {c.wants(0) ? change(grads[0], c["y"], true) : Tensor(),
          c.wants(1) ? change(grads[0], c["x"], false) : Tensor()};
}

Tensors tangent(const Tensors& tangents, const Context& c) {
  if (!tangents[1].defined()) return {change(tangents[0], c["y"], false)};
  const Tensor from_y = change(tangents[1], c["x"], true);
  return {tangents[0].defined() ? change(tangents[0], c["y"], false) + from_y : from_y};
}

// The public op's `dim`, counted from the end. As in torch.linalg, it is a dimension of the broadcast shape.
int64_t checked_dim(const Call& c) {
  const int64_t rank = std::max(c["x"].dim(), c["y"].dim()), dim = c.option("dim").toInt(),
                from_end = dim < 0 ? dim : dim - rank;
  TORCH_CHECK_INDEX(-rank <= dim && dim < rank, c.op.title, ": dim is ", dim, ", but the operands have ", rank,
                    " dimensions");
  for (const size_t k : {0, 1}) {
    c.require(c.operand(k).dim() >= -from_end && c.operand(k).sym_size(from_end) == 3, k,
              "of size 3 in the dimension dim");
  }
  return from_end;
}

Tensor moved(const Tensor& x, int64_t from, int64_t to) { return from == to ? x : x.movedim(from, to); }

KernelCall private_call(const Call& c, int64_t dim) {
  return {op_named("cross"), {moved(c["x"], dim, -1), moved(c["y"], dim, -1)}};
}

Tensors public_forward(const Call& c) {
  const int64_t dim = checked_dim(c);
  const Tensor product = private_call(c, dim).outputs()[0];
  return {dim == -1 ? product : product.movedim(-1, dim).clone(at::MemoryFormat::Contiguous)};
}

Tensors public_backward(const Call& c, const Tensors& grads) {
  const Tensor& grad = grads[0];
  const int64_t dim = checked_dim(c);
  check_grad(c, grad, c.broadcast([&](size_t k) { return c10::SymDimVector(c.operand(k).sym_sizes()); }));
  const Tensors gradients = private_call(c, dim).gradients(c, {moved(grad, dim, -1)});
  return {moved(gradients[0], -1, dim), moved(gradients[1], -1, dim)};
}

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  const Slot product{"product", "3"};
  define(library, {.name = "cross", .operands = {{"x", "3"}, {"y", "3"}}, .outputs = {product}}, by<Cross>(),
         {{{"y"}, {"x"}}, backward, tangent});
  define(library,
         {.name = "cross_backward",
          .operands = {{"grad", "3"}, {"v", "3"}},
          .outputs = {product},
          .options = "bool reversed"},
         by<CrossBackward>());
  define_public(library,
                {.name = "cross",
                 .operands = {{"x"}, {"y"}},
                 .outputs = {product},
                 .options = "int dim=-1",
                 .for_complex = "aten::linalg_cross"},
                {public_forward, public_backward});
}

}  // namespace gradops::ops::matrices::cross
