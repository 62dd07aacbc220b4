// softmax and its logarithm. docs/reductions.md has the formulas.
#include "ops/rows/softmax.h"

namespace gradops::ops::rows::softmax {

using namespace kernels::rows;

bool has_output(const Context& c) { return c.op.name == "_rows_softmax"; }
Expression shares(const Context& c) {
  return has_output(c) ? to_opmath(c["y"]) : Along(c)("softmax", {to_opmath(c["x"])});
}

// The Jacobian is symmetric, so both modes take this formula.
Tensors change(const Tensors& directions, const Context& c) {
  const Expression p = shares(c);
  return {chain(Along(c).centred(to_opmath(directions[0]), p), p).tensor()};
}

Tensors backward(const Tensors& grads, const Context& c) {
  const Tensor& saved = c[has_output(c) ? "y" : "x"];
  if (!is_final_backward({grads[0], saved})) return change(grads, c);
  return Along(c).kernel(has_output(c) ? "softmax_backward" : "softmax_of_halves_backward", {saved, grads[0]});
}

Tensors change_from_output(const Tensors& directions, const Context& c) {
  const Expression direction = to_opmath(directions[0]), p = to_opmath(c["y"]);
  return {chain(direction - Along(c).dot(direction, p), p).tensor()};
}

Tensors backward_from_output(const Tensors& grads, const Context& c) {
  return is_final_backward({grads[0], c["y"]}) ? Along(c).kernel("softmax_from_output_backward", {c["y"], grads[0]})
                                               : change_from_output(grads, c);
}

Tensors log_backward(const Tensors& grads, const Context& c) {
  if (is_final_backward({grads[0], c["x"]})) return Along(c).kernel("log_softmax_backward", {c["x"], grads[0]});
  return {gradient_of_log(Along(c), to_opmath(grads[0]), shares(c)).tensor()};
}

Tensors log_tangent(const Tensors& tangents, const Context& c) {
  return {tangent_of_log(Along(c), to_opmath(tangents[0]), shares(c)).tensor()};
}

Tensors log_backward_from_output(const Tensors& grads, const Context& c) {
  if (is_final_backward({grads[0], c["y"]}))
    return Along(c).kernel("log_softmax_from_output_backward", {c["y"], grads[0]});
  return {gradient_of_log(Along(c), to_opmath(grads[0]), Expression::value("exp", {to_opmath(c["y"])})).tensor()};
}

Tensors log_tangent_from_output(const Tensors& tangents, const Context& c) {
  return {tangent_of_log(Along(c), to_opmath(tangents[0]), Expression::value("exp", {to_opmath(c["y"])})).tensor()};
}

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  const Slot x = row("x"), y = row("y"), grad = row("grad"), by_x = row("by_x");
  const auto define_pair = [&](const std::string& name, Method forward, Method backward, Derivative derivative) {
    const std::string title = name.starts_with("log") ? "gradops.log_softmax" : "gradops.softmax";
    const Slot saved = row(derivative.reads[0][0]);
    define(library, {.name = name, .operands = {x}, .outputs = {y}, .title = title}, forward, std::move(derivative));
    define(library, {.name = name + "_backward", .operands = {saved, grad}, .outputs = {by_x}}, backward);
  };
  define_pair("softmax", kAlgorithm<Softmax>, kAlgorithm<SoftmaxBackward>, {{{"y"}}, backward, change});
  define_pair("softmax_of_halves", kAlgorithm<Softmax>, kAlgorithm<SoftmaxOfHalvesBackward>,
              {{{"x"}}, backward, change});
  define_pair("log_softmax", kAlgorithm<LogSoftmax>, kAlgorithm<LogSoftmaxBackward>,
              {{{"x"}}, log_backward, log_tangent});
  define_public(library, {.name = "softmax", .options = "int dim=-1", .autocast = Autocast::kFloat32OnCuda},
                "softmax_of_halves");
  define_public(library, {.name = "log_softmax", .options = "int dim=-1", .autocast = Autocast::kFloat32OnCuda});

  // For patch(): where later code takes 1 - p, only a slope from the same rounded p cancels it.
  define_pair("softmax_from_output", kAlgorithm<Softmax>, kAlgorithm<SoftmaxFromOutputBackward>,
              {{{"y"}}, backward_from_output, change_from_output});
  define_pair("log_softmax_from_output", kAlgorithm<LogSoftmax>, kAlgorithm<LogSoftmaxFromOutputBackward>,
              {{{"y"}}, log_backward_from_output, log_tangent_from_output});
}

}  // namespace gradops::ops::rows::softmax
