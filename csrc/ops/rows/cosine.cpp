// The cosine of the angle between two vectors. docs/ops.md has the formulas.
#include "ops/rows/along.h"

namespace gradops::ops::rows::cosine {

using namespace kernels::rows;
using E = Expression;

// The cosine is symmetric, so its slope in v is its slope in u with the two swapped.
E slope_in_first(const Context& c, const char* first, const char* second) {
  return Along(c)("cosine_similarity_slope", {to_opmath(c[first]), to_opmath(c[second])}, {c.option("least_divisor")});
}

Tensors backward(const Tensors& grads, const Context& c) {
  const Along along(c);
  const bool fuses = is_final_backward({grads[0], c["u"], c["v"]});
  const Stack options{c.option("least_divisor")};
  if (fuses && c.wants(0) && c.wants(1))
    return along.kernel("cosine_similarity_backward", {c["u"], c["v"], grads[0]}, options);
  const auto by_first = [&](const char* first, const char* second) {
    if (fuses) return along.kernel("cosine_similarity_backward_u", {c[first], c[second], grads[0]}, options)[0];
    return chain(along.from_numbers(grads[0]), slope_in_first(c, first, second)).tensor();
  };
  return {c.wants(0) ? by_first("u", "v") : Tensor(), c.wants(1) ? by_first("v", "u") : Tensor()};
}

Tensors tangent(const Tensors& tangents, const Context& c) {
  const Along along(c);
  const auto by_first = [&](const Tensor& direction, const char* first, const char* second) {
    return direction.defined() ? along.dot(to_opmath(direction), slope_in_first(c, first, second)) : 0;
  };
  return {along.to_numbers(by_first(tangents[0], "u", "v") + by_first(tangents[1], "v", "u"))};
}

// The Jacobian of x / max(norm(x), least), which is symmetric.
struct Projection {
  Projection(const Along& along, const E& x, double least)
      : along(along),
        is_short(along("norm", {x}) < least),
        unit(select(is_short, 0, along("normalize", {x}))),
        inverse(select(is_short, least > 0 ? 1 / least : 0, along.inverse_norm(x))) {}
  E operator()(const E& d) const { return d.is_zero() ? d : chain(d - chain(along.dot(d, unit), unit), inverse); }

  const Along along;
  const E is_short, unit, inverse;
};

// The cosine's Hessian blocks d2/du2 and d2/du dv, which are the derivatives of its slope in u.
struct Blocks {
  explicit Blocks(const Context& c)
      : context(c),
        along(c),
        least(c.option("least_divisor").toDouble()),
        at_u(along, to_opmath(c["u"]), least),
        at_v(along, to_opmath(c["v"]), least) {}

  E in_u(const E& d) const {
    if (d.is_zero()) return 0;
    const E slope = slope_in_first(context, "u", "v");
    const E cosine = along("cosine_similarity", {to_opmath(context["u"]), to_opmath(context["v"])}, {least});
    const E turned = chain(along.dot(d, slope), at_u.unit) + chain(along.dot(d, at_u.unit), slope);
    return -chain(turned + chain(at_u(d), select(at_u.is_short, 0, cosine)), at_u.inverse);
  }

  const Context& context;
  const Along along;
  const double least;
  const Projection at_u, at_v;
};

Tensors slope_backward(const Tensors& grads, const Context& c) {
  const Blocks hessian(c);
  const E grad = to_opmath(grads[0]);
  return {c.wants(0) ? hessian.in_u(grad).tensor() : Tensor(),
          c.wants(1) ? hessian.at_v(hessian.at_u(grad)).tensor() : Tensor()};
}

Tensors slope_tangent(const Tensors& tangents, const Context& c) {
  const Blocks hessian(c);
  return {(hessian.in_u(to_opmath(tangents[0])) + hessian.at_u(hessian.at_v(to_opmath(tangents[1])))).tensor()};
}

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  const Slot u = row("u"), v = row("v"), grad = number("grad"), by_u = row("by_u");
  const char* least = "float least_divisor=0.";
  define(library, {.name = "cosine_similarity", .operands = {u, v}, .outputs = {number("cosine")}, .options = least},
         kAlgorithm<Cosine>, {{{"u", "v"}, {"u", "v"}}, backward, tangent});
  define(library,
         {.name = "cosine_similarity_backward",
          .operands = {u, v, grad},
          .outputs = {by_u, row("by_v")},
          .options = least},
         kAlgorithm<CosineBackward>);
  define(library,
         {.name = "cosine_similarity_backward_u", .operands = {u, v, grad}, .outputs = {by_u}, .options = least},
         kAlgorithm<CosineBackward>);
  define(library, {.name = "cosine_similarity_slope", .operands = {u, v}, .outputs = {by_u}, .options = least},
         kAlgorithm<CosineSlope>, {{{"u", "v"}, {"u", "v"}}, slope_backward, slope_tangent});
  define_public(library, {.name = "cosine_similarity", .options = "int dim=-1", .autocast = Autocast::kFloat32OnCuda});
}

}  // namespace gradops::ops::rows::cosine
