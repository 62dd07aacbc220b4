// The trace.
#include <ATen/ops/zeros.h>

#include "ops/matrices/zero_rule.h"

namespace gradops::ops::matrices::trace {

Tensors backward(const Tensors& grads, const Context& c) {
  if (!is_final_on_cpu(grads[0])) return {chain(identity(c["x"]), as_matrices(grads[0]))};
  Tensor result = at::zeros(c["x"].sizes(), grads[0].options());
  result.diagonal(0, -2, -1).copy_(grads[0].unsqueeze(-1));
  return {result};
}

Tensors tangent(const Tensors& tangents, const Context&) { return call("trace", {tangents[0]}); }

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  define(library, {.name = "trace", .operands = {{"x", "nk"}}, .outputs = {{"sum"}}}, by<kernels::matrices::Trace>(),
         {{{"x"}}, backward, tangent});
  define_public(library, {.name = "trace", .autocast = Autocast::kFloat32OnCpu, .for_complex = "aten::trace"});
}

}  // namespace gradops::ops::matrices::trace
