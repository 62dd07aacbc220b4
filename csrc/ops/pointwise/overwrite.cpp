#include "ops/pointwise/overwrite.h"

#include <c10/core/InferenceMode.h>

#include "ops/autograd/modes.h"
#include "ops/autograd/node.h"
#include "ops/core/types.h"
#include "ops/pointwise/overlap.h"

namespace gradops::ops::pointwise {
namespace {

bool is_batched(const Tensor& x) {
  return x.key_set().has(c10::DispatchKey::FuncTorchBatched) || at::isBatchedTensor(x);
}

const char* why_operand_cannot_fit(const Tensor& x, const Tensor& y) {
  if (x.device() != y.device() && !(y.is_cpu() && y.dim() == 0)) return "the other operand is on another device";
  bool fits = y.dim() <= x.dim() && (is_batched(x) || !is_batched(y));
  for (int64_t d = -y.dim(); fits && d < 0; ++d) fits = equal(y.sym_size(d), 1) || equal(y.sym_size(d), x.sym_size(d));
  return fits ? nullptr : "the result has another shape";
}

}  // namespace

const char* why_result_cannot_fit(const RuleOp& op, Arguments arguments) {
  const Arguments operands = arguments.slice(0, op.operands.size());
  const Tensor& x = operands[0].toTensor();
  bool is_alike = true;
  for (const IValue& y : operands) {
    if (y.isTensor()) check_storage(op, op.operands[&y - operands.begin()].name, y.toTensor());
    if (y.isTensor() && !is_dense(y.toTensor())) return "an operand is not a dense tensor";
    is_alike &= y.isTensor() ? y.toTensor().scalar_type() == x.scalar_type() : !y.isComplexDouble();
  }
  const bool keeps_type = x.is_complex() ? op.rule.info.complex && !op.rule.info.real_result : x.is_floating_point();
  if (!keeps_type || (!is_alike && promote(operands) != x.scalar_type())) return "the result has another type";
  if (may_overlap_itself(x)) return "its elements share memory";
  if (x._is_zerotensor()) return "it is a constant zero";
  if (x.is_inference() && !c10::InferenceMode::is_enabled()) return "it was made in inference mode";
  for (const IValue& y : operands.slice(1)) {
    if (const char* reason = y.isTensor() ? why_operand_cannot_fit(x, y.toTensor()) : nullptr) return reason;
  }
  return nullptr;
}

const char* why_history_is_fixed(const Tensor& x) {
  const auto* view = torch::autograd::impl::get_view_autograd_meta(x);
  if (view && view->has_bw_view()) {
    if (view->get_creation_meta() != torch::autograd::CreationMeta::DEFAULT) {
      return "it is one of several views that an op returned, or a view that autograd did not record";
    }
    const Tensor& base = view->get_backward_view().base_;
    if (base.requires_grad() && base.is_leaf()) return "it is a view of a leaf that requires grad";
    if (may_overlap_itself(base)) return "it is a view of a tensor whose elements share memory";
  }
  return x.requires_grad() && x.is_leaf() ? "it is a leaf that requires grad" : nullptr;
}

int operands_with_grad(const RuleOp& op, Arguments arguments) {
  int bits = 0;
  for (size_t k = 0; k < op.operands.size(); ++k) {
    bits |= (arguments[k].isTensor() && is_recorded(arguments[k].toTensor())) << k;
  }
  return bits;
}

bool must_copy(const RuleOp& op, Arguments arguments) {
  return is_within_transform() || std::ranges::any_of(arguments.slice(0, op.operands.size()), [](const IValue& x) {
           return x.isTensor() && (is_wrapped(x.toTensor()) || has_tangent(x.toTensor()));
         });
}

static Tensor copy_of(const RuleOp& op, Arguments arguments, size_t k) {
  check_storage(op, op.operands[k].name, arguments[k].toTensor());
  return arguments[k].toTensor().clone();
}

void overwrite_by_copy(const RuleOp& op, Arguments arguments) {
  const Tensor& x = arguments[0].toTensor();
  Stack copies = arguments.vec();
  // The op may save any operand, and another may be a view of the first.
  for (size_t k = 0; k < op.operands.size() && at::GradMode::is_enabled(); ++k) {
    if (copies[k].isTensor() && op.derivative.saved_for(~0)[k]) copies[k] = copy_of(op, arguments, k);
  }
  x.copy_(op.call(std::move(copies))[0]);
}

void overwrite_memory(const RuleOp& op, Arguments arguments) {
  Tensors outputs{arguments[0].toTensor()};
  c10::SmallVector<IValue, 4> apart(arguments.begin(), arguments.end());
  const Call call(op, apart);
  op.lay_out(call);  // for its checks
  if (call.device.is_meta() || outputs[0].numel() == 0) return;
  for (size_t k = 1; k < op.operands.size(); ++k) {
    if (apart[k].isTensor() && may_overlap_in_part(outputs[0], call.operand(k))) apart[k] = call.operand(k).clone();
  }
  op.run(call, outputs);
}

void record_overwrite(const RuleOp& op, const Derivative& derivative, Stack arguments,
                      c10::function_ref<void()> write) {
  const Tensor x = arguments[0].toTensor();
  const auto node = make_node<OpNode>(op, arguments);
  for (size_t k = 0; k < op.operands.size(); ++k) {
    const bool is_read = arguments[k].isTensor() && derivative.saved_for(node->connected())[k];
    if (is_read && arguments[k].toTensor().is_alias_of(x)) arguments[k] = copy_of(op, arguments, k);
  }
  write();
  torch::autograd::impl::rebase_history(x, {node, node->add_input_metadata(x)});
  node->save(derivative, arguments, IValue(x));
}

}  // namespace gradops::ops::pointwise
