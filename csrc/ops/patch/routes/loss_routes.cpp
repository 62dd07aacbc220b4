// The routes of the losses.
#include <ATen/ExpandUtils.h>
#include <ATen/SavedTensorHooks.h>

#include "ops/autograd/modes.h"
#include "ops/patch/routes/gpu_classes.h"
#include "ops/patch/routes/saved.h"
#include "ops/rows/losses.h"

namespace gradops::ops::patch {
namespace {

const char* reduction_of(const Request& r) {
  const int64_t number = r.find("reduction").toInt();
  return number == at::Reduction::None   ? "none"
         : number == at::Reduction::Mean ? "mean"
         : number == at::Reduction::Sum  ? "sum"
                                         : "";
}

// torch promotes these in ways of its own, and refuses to differentiate most weights.
bool is_plain_weight(const IValue& weight, const Tensor& x) {
  if (weight.isNone()) return true;
  const Tensor& given = weight.toTensor();
  return given.dtype() == x.dtype() && given.device() == x.device() && !given.requires_grad();
}

// On a GPU, large logits are copied only if the model does overwrite them. What a hook has packed could not be replaced
// then, and memory that cannot be resized is another library's. On the CPU, too much code writes outside the
// dispatcher.
Tensor logits_to_save(const Request& r, const Tensor& x) {
  const bool can_wait = is_on_gpu(x) && r.is_ordinary && is_recorded(x) && !has_tangent(x) && x.nbytes() >= 1 << 20 &&
                        x.storage().resizable() && !at::SavedTensorDefaultHooks::get_hooks();
  return can_wait ? copy_on_write(x, torch::autograd::impl::gradient_edge(x)) : r.private_copy(x);
}

// torch saves the log_softmax, and lets a model overwrite the logits. Under CUDA's autocast its last step is in
// float32.
Tensors cross_entropy(const Request& r) {
  const Tensor &x = r.tensor(0), &target = r.tensor(1);
  const IValue ignored = r.find("ignore_index");
  const bool has_labels = target.scalar_type() == at::kLong && target.sym_sizes() != x.sym_sizes();
  if (!x.is_floating_point() || !(has_labels || target.dtype() == x.dtype()) || !is_plain_weight(r.arguments[2], x) ||
      !ignored.isInt())
    return declined();
  if (equal(x.sym_numel(), 0) || x.dim() == 0) return declined();
  // On the CPU, Inductor's gradient sums a one-hot row. From this size on, that costs more than our op's own launch.
  const bool beats_compiler =
      has_labels && x.is_cpu() && x.dim() == 2 && TORCH_STATICALLY_KNOWN_TRUE(x.sym_numel().sym_ge(1 << 17));
  if (!beats_compiler && r.leaves_rows_to_compiler(x.sym_size(x.dim() > 1), kLongestCompiledSoftmax)) return declined();
  const double smoothing = r.find("label_smoothing").toDouble();
  const bool is_usual = smoothing >= 0 && *reduction_of(r);
  // A label is a float in the kernels.
  if (!is_usual || (x.scalar_type() != at::kDouble && less(1 << 24, x.sym_size(x.dim() > 1)))) return declined();
  const bool widens = r.is_autocast && x.is_cuda() && x.element_size() == 2;
  const bool widens_loss = widens && r.is_ordinary && has_labels && smoothing == 0 && rows::has_long_rows(x);
  return call_public(widens_loss ? "gradops::_cross_entropy_in_opmath" : "gradops::cross_entropy",
                     {widens && !widens_loss ? x.to(at::kFloat) : logits_to_save(r, x),
                      target,
                      r.arguments[2],
                      {},
                      ignored,
                      {},
                      reduction_of(r),
                      r.find("label_smoothing")});
}

// torch lays out the losses like the target.
Tensors with_logits(const Request& r) {
  const Tensor &x = r.tensor(0), &target = r.tensor(1);
  const IValue weight = r.find("weight"), of_yes = r.find("pos_weight");
  if (target.dtype() != x.dtype() || !is_plain_weight(weight, x) || !is_plain_weight(of_yes, x)) return declined();
  const auto fits = [&](const IValue& y) {
    return y.isNone() || at::is_expandable_to(y.toTensor().sym_sizes(), x.sym_sizes());
  };
  if (target.sym_sizes() != x.sym_sizes() || !fits(weight) || !fits(of_yes) || !*reduction_of(r)) return declined();
  if (r.find("reduction").toInt() == at::Reduction::None &&
      !(x.sym_strides() == target.sym_strides() &&
        (weight.isNone() || (x.is_contiguous() && weight.toTensor().is_contiguous()))))
    return declined();
  return call_public("gradops::binary_cross_entropy_with_logits", {x, target, weight, {}, {}, reduction_of(r), of_yes});
}

}  // namespace

void add_loss_routes(Table& table) {
  table.add({"cross_entropy", "cross_entropy_loss"}, {"cross_entropy_loss"}, cross_entropy);
  table.add({"binary_cross_entropy_with_logits"}, {"binary_cross_entropy_with_logits"}, with_logits);
}

}  // namespace gradops::ops::patch
