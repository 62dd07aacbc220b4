// The Euclidean distances between all pairs of points. cdist, cdist_backward and pair_products are differentiated in
// terms of each other, and none materialises x(i) - y(j). docs/ops.md has the formulas.
#include <ATen/ops/zeros_like.h>

#include "ops/autograd/modes.h"
#include "ops/matrices/matrix_op.h"
#include "ops/pairs/distance_kernels.h"
#include "ops/pointwise/expression.h"
#include "ops/singular/lengths.h"

namespace gradops::ops::pairs {

using namespace matrices;
using E = pointwise::Expression;

Tensor or_zeros(const Tensor& direction, const Tensor& like) {
  return direction.defined() ? direction : at::zeros_like(like);
}

// x / distances under the zero rule, and 0 at distance 0.
E over(const E& x, const Tensor& distances) {
  return chain(x, 1 / select(E(distances) == 0, math::kInfinity, E(distances)));
}

// (x(i) - y(j)) . (dx(i) - dy(j))
E products(const Tensor& x, const Tensor& y, const Tensor& dx, const Tensor& dy) {
  return dx.defined() || dy.defined() ? E(call("pair_products", {x, y, or_zeros(dx, x), or_zeros(dy, y)})[0]) : 0;
}

// The sums of weights(i, j) (x(i) - y(j)) over j, and of its negative over i. This matmul form cancels for close
// points, so it is used only where x and y are tangents or gradients, which are seldom close.
Tensors pulls(const Tensor& weights, const Tensor& x, const Tensor& y) {
  return {weights.sum(-1, /*keepdim=*/true) * x - weights.matmul(y),
          weights.sum(-2).unsqueeze(-1) * y - weights.mT().matmul(x)};
}

Tensors backward(const Tensors& grads, const Context& c) {
  Tensors results = call("cdist_backward", {grads[0], c["x"], c["y"], c["distances"], c.wants(0), c.wants(1)});
  if (!is_recorded(grads[0]) && !c.liveness) return results;
  return ops::singular::with_curvature_at_origin(
      std::move(results), grads[0], c, [&] { return c["distances"]; },
      [x = c["x"], y = c["y"]](const Tensor& curvatures, const Tensors& changes) {
        return pulls(curvatures, or_zeros(changes[0], x), or_zeros(changes[1], y));
      });
}

Tensors tangent(const Tensors& tangents, const Context& c) {
  return {over(products(c["x"], c["y"], tangents[0], tangents[1]), c["distances"]).tensor()};
}

// An output that was not asked for is zero.
Tensors asked_for(const Tensors& both, const Context& c) {
  return {c.option("for_x").toBool() ? both[0] : Tensor(), c.option("for_y").toBool() ? both[1] : Tensor()};
}

Tensors gradients_backward(const Tensors& given, const Context& c) {
  const Tensors grads = asked_for(given, c);
  const Tensor &x = c["x"], &y = c["y"], &distances = c["distances"];
  if (!grads[0].defined() && !grads[1].defined()) return {};
  const E weights = over(E(c["grad"]), distances), by_grad = over(products(x, y, grads[0], grads[1]), distances);
  const Tensors by_points = pulls(weights.tensor(), or_zeros(grads[0], x), or_zeros(grads[1], y));
  return {by_grad.tensor(), by_points[0], by_points[1], (-chain(weights, by_grad)).tensor()};
}

Tensors gradients_tangent(const Tensors& tangents, const Context& c) {
  const Tensor &x = c["x"], &y = c["y"], &distances = c["distances"];
  const E weights = over(E(c["grad"]), distances);
  const E change = E(or_zeros(tangents[0], c["grad"])) - chain(weights, E(or_zeros(tangents[3], distances)));
  const Tensors first =
      call("cdist_backward", {change.tensor(), x, y, distances, c.option("for_x"), c.option("for_y")});
  const Tensors second = pulls(weights.tensor(), or_zeros(tangents[1], x), or_zeros(tangents[2], y));
  return asked_for({first[0] + second[0], first[1] + second[1]}, c);
}

Tensors products_backward(const Tensors& grads, const Context& c) {
  const Tensor distances = call("cdist", {c["x"], c["y"]})[0];
  Tensors results = pulls(grads[0], c["dx"], c["dy"]);
  // Pre-multiply by the distance, which cdist_backward divides out. That kernel subtracts close points exactly.
  const Tensor safe = select(E(distances.detach()) == 0, 1, E(distances.detach())).tensor();
  const Tensors by_changes =
      call("cdist_backward", {chain(E(grads[0]), E(safe)).tensor(), c["x"], c["y"], safe, true, true});
  results.append(by_changes.begin(), by_changes.end());
  return results;
}

Tensors products_tangent(const Tensors& tangents, const Context& c) {
  return {(products(c["dx"], c["dy"], tangents[0], tangents[1]) + products(c["x"], c["y"], tangents[2], tangents[3]))
              .tensor()};
}

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  const Slot x{"x", "pm"}, y{"y", "rm"}, distances{"distances", "pr"};
  const char* title = "gradops.cdist";
  const std::vector saved{"x", "y", "distances"}, with_grad{"grad", "x", "y", "distances"}, four{"x", "y", "dx", "dy"};
  define(library, {.name = "cdist", .operands = {x, y}, .outputs = {distances}, .title = title},
         without_kernel(compute_distances), {{saved, saved}, backward, tangent});
  define(library,
         {.name = "cdist_backward",
          .operands = {{"grad", "pr"}, x, y, distances},
          .outputs = {{"by_x", "pm"}, {"by_y", "rm"}},
          .options = "bool for_x, bool for_y",
          .title = "gradops.cdist_backward"},
         without_kernel(compute_gradients),
         {{with_grad, with_grad, with_grad, with_grad}, gradients_backward, gradients_tangent, 2});
  define(library,
         {.name = "pair_products",
          .operands = {x, y, {"dx", "pm"}, {"dy", "rm"}},
          .outputs = {{"products", "pr"}},
          .title = title},
         without_kernel(compute_products), {{four, four, four, four}, products_backward, products_tangent});
  define_public(library, {.name = "cdist", .autocast = Autocast::kFloat32, .title = title});
}

}  // namespace gradops::ops::pairs
