// softmax and its logarithm. docs/ops.md has the formulas.
#include "ops/rows/softmax.h"

namespace gradops::ops::rows::softmax {

using namespace kernels::rows;

Expression shares(const Context& c) { return Along(c)("softmax", {to_opmath(c["x"])}); }

// The Jacobian is symmetric, so both modes take this formula. A half type's output is too coarse to give the shares.
template <bool kOfHalves> Tensors change(const Tensors& directions, const Context& c) {
  const Expression p = kOfHalves ? shares(c) : to_opmath(c["y"]);
  return {chain(Along(c).centred(to_opmath(directions[0]), p), p).tensor()};
}

template <bool kOfHalves> Tensors backward(const Tensors& grads, const Context& c) {
  const Tensor& saved = c[kOfHalves ? "x" : "y"];
  if (!is_final_backward({grads[0], saved})) return change<kOfHalves>(grads, c);
  return Along(c).kernel(kOfHalves ? "softmax_of_halves_backward" : "softmax_backward", {saved, grads[0]});
}

Tensors log_backward(const Tensors& grads, const Context& c) {
  if (is_final_backward({grads[0], c["x"]})) return Along(c).kernel("log_softmax_backward", {c["x"], grads[0]});
  return {gradient_of_log(Along(c), to_opmath(grads[0]), shares(c)).tensor()};
}

Tensors log_tangent(const Tensors& tangents, const Context& c) {
  return {tangent_of_log(Along(c), to_opmath(tangents[0]), shares(c)).tensor()};
}

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  define_pair(library, "softmax", "gradops.softmax", kAlgorithm<Softmax>, kAlgorithm<SoftmaxBackward>,
              {{{"y"}}, backward<false>, change<false>});
  define_pair(library, "softmax_of_halves", "gradops.softmax", kAlgorithm<Softmax>, kAlgorithm<SoftmaxOfHalvesBackward>,
              {{{"x"}}, backward<true>, change<true>});
  define_pair(library, "log_softmax", "gradops.log_softmax", kAlgorithm<LogSoftmax>, kAlgorithm<LogSoftmaxBackward>,
              {{{"x"}}, log_backward, log_tangent});
  define_public(library, {.name = "softmax", .options = "int dim=-1", .autocast = Autocast::kFloat32OnCuda},
                "softmax_of_halves");
  define_public(library, {.name = "log_softmax", .options = "int dim=-1", .autocast = Autocast::kFloat32OnCuda});
}

}  // namespace gradops::ops::rows::softmax
