// Row ops with torch's conventions. Most take their slope from the rounded output, as torch does: where later code
// computes 1 - y, only that slope cancels the rounding.
#include <ATen/ops/broadcast_tensors.h>

#include "ops/core/registration.h"
#include "ops/rows/softmax.h"

namespace gradops::ops::rows::torch_variants {

using namespace kernels::rows;
using E = Expression;

Tensors softmax_change(const Tensors& directions, const Context& c) {
  const E direction = to_opmath(directions[0]), p = to_opmath(c["y"]);
  return {chain(direction - Along(c).dot(direction, p), p).tensor()};
}

Tensors softmax_backward(const Tensors& grads, const Context& c) {
  if (!is_final_backward({grads[0], c["y"]})) return softmax_change(grads, c);
  return Along(c).kernel("softmax_from_output_backward", {c["y"], grads[0]});
}

E shares_of_log(const Context& c) { return E::value("exp", {to_opmath(c["y"])}); }

Tensors log_softmax_backward(const Tensors& grads, const Context& c) {
  if (is_final_backward({grads[0], c["y"]}))
    return Along(c).kernel("log_softmax_from_output_backward", {c["y"], grads[0]});
  return {softmax::gradient_of_log(Along(c), to_opmath(grads[0]), shares_of_log(c)).tensor()};
}

Tensors log_softmax_tangent(const Tensors& tangents, const Context& c) {
  return {softmax::tangent_of_log(Along(c), to_opmath(tangents[0]), shares_of_log(c)).tensor()};
}

// exp(x - total). Infinities that are equal to the total share the gradient, as they do in the exact slope.
E logsumexp_slope(const Context& c) {
  const E x = to_opmath(c["x"]), total = Along(c).from_numbers(c["total"]), is_infinite(total.tensor().isinf());
  return select(is_infinite, Along(c)("logsumexp_slope", {x}), E::value("exp", {x - total}));
}

Tensors logsumexp_backward(const Tensors& grads, const Context& c) {
  if (is_final_backward({grads[0], c["x"]}))
    return Along(c).kernel("logsumexp_from_output_backward", {c["x"], grads[0], c["total"]});
  return {chain(Along(c).from_numbers(grads[0]), logsumexp_slope(c)).tensor()};
}

Tensors logsumexp_tangent(const Tensors& tangents, const Context& c) {
  return {Along(c).to_numbers(Along(c).dot(to_opmath(tangents[0]), logsumexp_slope(c)))};
}

// Of x / max(norm, least_divisor).
Tensors normalize_change(const Tensors& directions, const Context& c) {
  const Along along(c);
  const double least = c.option("least_divisor").toDouble();
  const E direction = to_opmath(directions[0]), x = to_opmath(c["x"]), is_short = along("norm", {x}) < least;
  const E y = to_opmath(along("normalize_from_output", {E(c["x"])}, {least}).tensor());
  const E across = direction - chain(select(is_short, 0, along.dot(direction, y)), y);
  return {chain(across, select(is_short, least > 0 ? 1 / least : 0, along.inverse_norm(x))).tensor()};
}

Tensors normalize_backward(const Tensors& grads, const Context& c) {
  if (!is_final_backward({grads[0], c["x"]})) return normalize_change(grads, c);
  return Along(c).kernel("normalize_from_output_backward", {c["x"], grads[0]}, {c.option("least_divisor")});
}

// The cosine similarity, with torch's arguments. It broadcasts along `dim` too.
Stack with_least_divisor(Stack given) {
  const KernelOp& op = op_named("cosine_similarity");
  const Call call(op, Arguments(given));
  const int64_t rank = std::max(call.operand(0).dim(), call.operand(1).dim());
  const c10::DimVector dims = read_dims(op.title, given[2], rank);
  const bool needs_same_shapes = std::ranges::any_of(call.operands(), [&](const IValue& x) {
    return rank > 0 && (x.toTensor().dim() < -dims[0] || equal(x.toTensor().sym_size(dims[0]), 1));
  });
  const Tensors given_rows = tensors_of(call.operands());
  const auto both =
      needs_same_shapes ? at::broadcast_tensors(given_rows) : std::vector(given_rows.begin(), given_rows.end());
  return {op.call({both[0], both[1], c10::IntArrayRef(dims), false, given[3]})[0]};
}

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  const Slot x = row("x"), y = row("y"), total = number("total");
  softmax::define_pair(library, "softmax_from_output", "gradops.softmax", kAlgorithm<Softmax>,
                       kAlgorithm<SoftmaxFromOutputBackward>, {{{"y"}}, softmax_backward, softmax_change});
  softmax::define_pair(library, "log_softmax_from_output", "gradops.log_softmax", kAlgorithm<LogSoftmax>,
                       kAlgorithm<LogSoftmaxFromOutputBackward>, {{{"y"}}, log_softmax_backward, log_softmax_tangent});
  define(library, {.name = "logsumexp_from_output", .operands = {x}, .outputs = {total}}, kAlgorithm<Logsumexp>,
         {{{"x", "total"}}, logsumexp_backward, logsumexp_tangent});
  define(library, {.name = "logsumexp_from_output_backward", .operands = {x, number("grad"), total}, .outputs = {y}},
         kAlgorithm<LogsumexpFromOutputBackward>);
  const char* least = "float least_divisor";
  define(library, {.name = "normalize_from_output", .operands = {x}, .outputs = {y}, .options = least},
         kAlgorithm<Normalize>, {{{"x"}}, normalize_backward, normalize_change});
  define(library,
         {.name = "normalize_from_output_backward", .operands = {x, row("grad")}, .outputs = {y}, .options = least},
         kAlgorithm<NormalizeFromOutputBackward>);
  define_composite(library, "_cosine_similarity(Tensor u, Tensor v, int dim, float eps) -> Tensor", with_least_divisor);
}

}  // namespace gradops::ops::rows::torch_variants
