// The Euclidean length, and the unit vector. docs/ops.md has the formulas.
#include "ops/rows/along.h"
#include "ops/singular/lengths.h"

namespace gradops::ops::rows::norm {

using namespace kernels::rows;

Tensors norm_backward(const Tensors& grads, const Context& c) {
  const Along along(c);
  const IValue& drops_at_zero = c.option("drops_at_zero");
  if (is_final_backward({grads[0], c["x"]})) return along.kernel("norm_backward", {c["x"], grads[0]}, {drops_at_zero});
  Expression grad = along.from_numbers(grads[0]);
  if (drops_at_zero.toBool()) grad = select(along("norm", {to_opmath(c["x"].detach())}) == 0, 0, grad);
  return ops::singular::with_curvature_at_origin(
      {chain(grad, along("normalize", {to_opmath(c["x"])})).tensor()}, grads[0], c,
      [&] { return along.kernel("norm", {c["x"]})[0]; },
      [along](const Tensor& curvatures, const Tensors& changes) {
        return Tensors{chain(along.from_numbers(curvatures), to_opmath(changes[0])).tensor()};
      });
}

Tensors norm_tangent(const Tensors& tangents, const Context& c) {
  const Along along(c);
  return {along.to_numbers(along.dot(to_opmath(tangents[0]), along("normalize", {to_opmath(c["x"])})))};
}

// The Jacobian is symmetric, so both modes take this formula. As in the fused kernel, a dominant element takes 1 - y^2
// from the other squares.
Tensors normalize_change(const Tensors& directions, const Context& c) {
  const Along along(c);
  const Expression direction = to_opmath(directions[0]), x = to_opmath(c["x"]), unit = along("normalize", {x});
  const Expression dominant(unit.tensor().abs().gt(kDominant)), minor = select(dominant, 0, unit);
  const Expression parallel = select(dominant, along.dot(direction, minor), along.dot(direction, unit));
  const Expression across = chain(direction, select(dominant, along.dot(minor, minor), 1)) - chain(parallel, unit);
  return {chain(across, along.inverse_norm(x)).tensor()};
}

Tensors normalize_backward(const Tensors& grads, const Context& c) {
  return is_final_backward({grads[0], c["x"]}) ? Along(c).kernel("normalize_backward", {c["x"], grads[0]})
                                               : normalize_change(grads, c);
}

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  const Slot x = row("x"), y = row("y");
  // For patch(): in torch the zero vector drops its gradient, even an infinite one.
  const char* drops = "bool drops_at_zero=False";
  define(library, {.name = "norm", .operands = {x}, .outputs = {number("length")}, .options = drops}, kAlgorithm<Norm>,
         {{{"x"}}, norm_backward, norm_tangent});
  define(library, {.name = "norm_backward", .operands = {x, number("grad")}, .outputs = {y}, .options = drops},
         kAlgorithm<NormBackward>);
  define_public(library, {.name = "norm",
                          .options = "int[1]? dim=None, bool keepdim=False",
                          .autocast = Autocast::kFloat32OnCuda,
                          .for_complex = "aten::linalg_vector_norm"});

  define(library, {.name = "normalize", .operands = {x}, .outputs = {y}}, kAlgorithm<Normalize>,
         {{{"x"}}, normalize_backward, normalize_change});
  define(library, {.name = "normalize_backward", .operands = {x, row("grad")}, .outputs = {y}},
         kAlgorithm<NormalizeBackward>);
  define_public(library, {.name = "normalize", .options = "int dim=-1", .autocast = Autocast::kFloat32OnCuda});
}

}  // namespace gradops::ops::rows::norm
