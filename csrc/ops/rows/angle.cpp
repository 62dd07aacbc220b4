// The angle between two vectors. docs/ops.md has the formulas.
#include "ops/rows/along.h"

namespace gradops::ops::rows::angle {

using namespace kernels::rows;
using E = Expression;

// The angle is symmetric, so its slope in v is its slope in u with the two swapped.
Tensors backward(const Tensors& grads, const Context& c) {
  const Along along(c);
  const Tensor &u = c["u"], &v = c["v"];
  const bool fuses = is_final_backward({grads[0], u, v});
  if (fuses && c.wants(0) && c.wants(1)) return along.kernel("angle_between_backward", {u, v, grads[0]});
  const auto by_first = [&](const Tensor& first, const Tensor& second) {
    if (fuses) return along.kernel("angle_between_backward_u", {first, second, grads[0]})[0];
    return chain(along.from_numbers(grads[0]), along("angle_between_slope", {to_opmath(first), to_opmath(second)}))
        .tensor();
  };
  return {c.wants(0) ? by_first(u, v) : Tensor(), c.wants(1) ? by_first(v, u) : Tensor()};
}

Tensors tangent(const Tensors& tangents, const Context& c) {
  const Along along(c);
  const auto by_first = [&](const Tensor& direction, const Tensor& first, const Tensor& second) {
    return direction.defined()
               ? along.dot(to_opmath(direction), along("angle_between_slope", {to_opmath(first), to_opmath(second)}))
               : 0;
  };
  return {along.to_numbers(by_first(tangents[0], c["u"], c["v"]) + by_first(tangents[1], c["v"], c["u"]))};
}

// The angle's Hessian blocks d2/du2 and d2/du dv, which are the derivatives of its slope in u. Both are symmetric.
class Blocks {
 public:
  explicit Blocks(const Context& c) : Blocks(Along(c), to_opmath(c["u"]), to_opmath(c["v"])) {}

  E in_u(const E& direction) const {
    if (direction.is_zero()) return 0;
    const E turned = chain(along_.dot(direction, across_), unit_) + chain(along_.dot(direction, unit_), across_);
    return chain(chain(turned + chain(off_plane(direction), E::value("cos", {angle_}) / sine_), over_u_), over_u_);
  }

  E in_v(const E& direction) const {
    return direction.is_zero() ? direction : -chain(chain(off_plane(direction), over_u_), over_v_ / sine_);
  }

 private:
  Blocks(const Along& along, const E& u, const E& v)
      : along_(along),
        unit_(along("normalize", {u})),
        across_(-along("normalize", {along("angle_between_slope", {u, v})})),
        angle_(along("angle_between", {u, v})),
        is_flat_(along("norm", {across_}) == 0),
        over_u_(select(is_flat_, 0, along.inverse_norm(u))),
        over_v_(along.inverse_norm(v)),
        // Near pi, sin(angle) is inaccurate. The angle between u and -v is small there, and has the same sine.
        sine_(select(is_flat_, 1, E::value("sin", {select(angle_ < 2, angle_, along("angle_between", {u, -v}))}))) {}

  E off_plane(const E& direction) const {
    return direction - chain(along_.dot(direction, unit_), unit_) - chain(along_.dot(direction, across_), across_);
  }

  const Along along_;
  const E unit_, across_, angle_, is_flat_, over_u_, over_v_, sine_;
};

Tensors slope_backward(const Tensors& grads, const Context& c) {
  const Blocks hessian(c);
  return {c.wants(0) ? hessian.in_u(to_opmath(grads[0])).tensor() : Tensor(),
          c.wants(1) ? hessian.in_v(to_opmath(grads[0])).tensor() : Tensor()};
}

Tensors slope_tangent(const Tensors& tangents, const Context& c) {
  const Blocks hessian(c);
  return {(hessian.in_u(to_opmath(tangents[0])) + hessian.in_v(to_opmath(tangents[1]))).tensor()};
}

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  const Slot u = row("u"), v = row("v"), grad = number("grad"), by_u = row("by_u");
  define(library, {.name = "angle_between", .operands = {u, v}, .outputs = {number("angle")}}, kAlgorithm<Angle>,
         {{{"u", "v"}, {"u", "v"}}, backward, tangent});
  define(library, {.name = "angle_between_backward", .operands = {u, v, grad}, .outputs = {by_u, row("by_v")}},
         kAlgorithm<AngleBackward>);
  define(library, {.name = "angle_between_backward_u", .operands = {u, v, grad}, .outputs = {by_u}},
         kAlgorithm<AngleBackward>);
  define(library, {.name = "angle_between_slope", .operands = {u, v}, .outputs = {by_u}}, kAlgorithm<AngleSlope>,
         {{{"u", "v"}, {"u", "v"}}, slope_backward, slope_tangent});
  define_public(library, {.name = "angle_between", .options = "int dim=-1", .autocast = Autocast::kFloat32OnCuda});
}

}  // namespace gradops::ops::rows::angle
