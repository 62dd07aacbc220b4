// torch.cholesky_solve. Its derivatives are torch's: those of (L L^T)^-1 B in every entry of L.
#include <ATen/ops/cholesky_solve.h>

#include "ops/matrices/zero_rule.h"

namespace gradops::ops::matrices::cholesky_solve {

using namespace kernels::matrices;

Tensor solve(const Tensor& lower, const Tensor& b) { return call("cholesky_solve", {lower, b})[0]; }

// Only vmap makes a batch that the kernel does not take.
Tensors large(const Call& call) { return {at::cholesky_solve(call["b"], call["lower"])}; }

Tensors backward(const Tensors& grads, const Context& c) {
  const Tensor &grad = grads[0], &lower = c["lower"];
  if (c.wants(0) && is_final_backward({grad, lower, c["x"]}) && is_readable(grad)) {
    const Tensors results = call("cholesky_solve_backward", {lower, grad, c["x"]});
    return {results[1], results[0]};
  }
  const ZeroRule finite(grad, c["x"]);
  const Tensor l = finite(lower), by_b = solve(l, grad);
  if (!c.wants(0)) return {Tensor(), by_b};
  const Tensor half = by_b.matmul(finite(c["x"]).mT());
  return {(half + half.mT()).matmul(l).neg(), by_b};
}

Tensors tangent(const Tensors& tangents, const Context& c) {
  Tensor change = tangents[1];
  if (tangents[0].defined()) {
    const ZeroRule finite(tangents[0], c["x"]);
    const Tensor half = tangents[0].matmul(finite(c["lower"]).mT()),
                 from_lower = (half + half.mT()).matmul(finite(c["x"]));
    change = change.defined() ? change - from_lower : from_lower.neg();
  }
  return {solve(ZeroRule(change, c["x"])(c["lower"]), change)};
}

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  const Slot lower{"lower", "nn"}, x{"x", "nk", {}, Slot::kByColumns};
  define(library, {.name = "cholesky_solve", .operands = {lower, {"b", "nk"}}, .outputs = {x}},
         by<CholeskySolve>(large), {{{"lower", "x"}, {"lower", "x"}}, backward, tangent});
  define(library,
         {.name = "cholesky_solve_backward",
          .operands = {lower, {"grad", "nk"}, x},
          .outputs = {{"by_b", "nk"}, {"by_lower", "nn"}}},
         by<CholeskySolveBackward>());
}

}  // namespace gradops::ops::matrices::cholesky_solve
