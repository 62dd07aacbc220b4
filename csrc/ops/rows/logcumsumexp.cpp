// logcumsumexp. Its Jacobian ("mean") averages each prefix under that prefix's softmax, and "spread" is the transpose.
// The derivatives of both are again made of the two. docs/ops.md has the formulas.
#include "ops/rows/along.h"

namespace gradops::ops::rows::logcumsumexp {

using namespace kernels::rows;
using E = Expression;

class Maps {
 public:
  explicit Maps(const Context& c) : along_(c), x_(to_opmath(c["x"])) {}
  E mean(const E& t) const { return t.is_zero() ? t : along_("running_mean", {x_, t}); }
  E spread(const E& g) const { return g.is_zero() ? g : along_("running_spread", {x_, g}); }
  // The gradient in x of g . mean(t), which is symmetric in t and a tangent of x.
  E curvature(const E& g, const E& t) const {
    return t.is_zero() ? t : chain(spread(g), t) - spread(chain(g, mean(t)));
  }
  E covariance(const E& u, const E& t) const { return u.is_zero() ? u : mean(chain(u, t)) - chain(mean(u), mean(t)); }

 private:
  Along along_;
  E x_;
};

Tensors backward(const Tensors& grads, const Context& c) { return {Maps(c).spread(to_opmath(grads[0])).tensor()}; }
Tensors tangent(const Tensors& tangents, const Context& c) { return {Maps(c).mean(to_opmath(tangents[0])).tensor()}; }

Tensors mean_backward(const Tensors& grads, const Context& c) {
  const Maps maps(c);
  const E grad = to_opmath(grads[0]);
  return {c.wants(0) ? maps.curvature(grad, to_opmath(c["t"])).tensor() : Tensor(),
          c.wants(1) ? maps.spread(grad).tensor() : Tensor()};
}

Tensors mean_tangent(const Tensors& tangents, const Context& c) {
  const Maps maps(c);
  return {(maps.covariance(to_opmath(tangents[0]), to_opmath(c["t"])) + maps.mean(to_opmath(tangents[1]))).tensor()};
}

Tensors spread_backward(const Tensors& grads, const Context& c) {
  const Maps maps(c);
  const E grad = to_opmath(grads[0]);
  return {c.wants(0) ? maps.curvature(to_opmath(c["t"]), grad).tensor() : Tensor(),
          c.wants(1) ? maps.mean(grad).tensor() : Tensor()};
}

Tensors spread_tangent(const Tensors& tangents, const Context& c) {
  const Maps maps(c);
  return {(maps.curvature(to_opmath(c["t"]), to_opmath(tangents[0])) + maps.spread(to_opmath(tangents[1]))).tensor()};
}

Tensors spread_in_two_scans(const Call& call) {
  const Tensors shares = op_named("running_shares").call(call.arguments.vec());
  return op_named("later_shares").call({call["x"], shares[0], shares[1], call.option("dims"), call.option("keepdim")});
}

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  const Slot x = row("x"), y = row("y"), t = row("t"), top = row("top"), shares = row("shares");
  define(library, {.name = "logcumsumexp", .operands = {x}, .outputs = {y}}, kAlgorithm<Logcumsumexp>,
         {{{"x"}}, backward, tangent});
  define(library, {.name = "running_mean", .operands = {x, t}, .outputs = {y}}, kAlgorithm<RunningMean>,
         {{{"x", "t"}, {"x"}}, mean_backward, mean_tangent});
  define(library, {.name = "running_spread", .operands = {x, t}, .outputs = {y}},
         {.algorithm = -1, .first = spread_in_two_scans}, {{{"x", "t"}, {"x"}}, spread_backward, spread_tangent});
  define(library, {.name = "running_shares", .operands = {x, t}, .outputs = {top, shares}}, kAlgorithm<RunningShares>);
  define(library, {.name = "later_shares", .operands = {x, top, shares}, .outputs = {y}}, kAlgorithm<LaterShares>);
  define_public(library, {.name = "logcumsumexp", .options = "int dim", .for_complex = "aten::logcumsumexp"});
}

}  // namespace gradops::ops::rows::logcumsumexp
