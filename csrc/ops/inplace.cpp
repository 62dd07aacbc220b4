// The in-place ops. They run the kernels, and record the autograd node, of their out-of-place namesakes.
#include "ops/inplace.h"

#include <ATen/LegacyBatchedTensorImpl.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/InferenceMode.h>

#include "ops/checks.h"
#include "ops/node.h"
#include "ops/overlap.h"
#include "ops/registration.h"
#include "ops/types.h"

namespace gradops::ops {
namespace {

using c10::DispatchKey;
using Handle = std::shared_ptr<c10::OperatorHandle>;

constexpr const char* kRules[] = {"add",    "sub",  "neg",        "mul", "div", "pow", "atan2",
                                  "square", "sqrt", "reciprocal", "abs", "exp", "log", "atan"};

// The second operand, if that is a tensor.
const Tensor* other_tensor(const Op& op, Arguments arguments) {
  return op.input_count() == 2 && arguments[1].isTensor() ? &arguments[1].toTensor() : nullptr;
}

// A bit for each operand whose gradient autograd would record.
int operands_with_grad(const Op& op, Arguments arguments) {
  if (!at::GradMode::is_enabled()) return 0;
  const Tensor* y = other_tensor(op, arguments);
  return arguments[0].toTensor().requires_grad() | (y && y->requires_grad()) << 1;
}

bool is_dense(const Tensor& x) { return x.defined() && x.layout() == at::kStrided && !x.is_nested(); }
bool is_batched(const Tensor& x) { return x.key_set().has(DispatchKey::FuncTorchBatched) || at::isBatchedTensor(x); }

// Why the first operand's memory cannot take the result, or null.
const char* misfit(const Op& op, Arguments arguments) {
  const Tensor &x = arguments[0].toTensor(), *y = other_tensor(op, arguments);
  if (!is_dense(x) || (y && !is_dense(*y))) return "an operand is not a dense tensor";
  const at::ScalarType type = x.scalar_type();
  const bool keeps_type = x.is_complex() ? op.rule.info.complex && op.name != "abs" : at::isFloatingType(type);
  const bool is_alike = op.input_count() == 1 || (y ? y->scalar_type() == type : !arguments[1].isComplexDouble());
  if (!keeps_type || (!is_alike && promote(arguments.slice(0, 2)) != type)) return "the result has another type";
  if (may_overlap_itself(x)) return "its elements share memory";
  if (x._is_zerotensor()) return "it is a constant zero";
  if (x.is_inference() && !c10::InferenceMode::is_enabled()) return "it was made in inference mode";
  if (!y) return nullptr;
  if (x.device() != y->device() && !(y->is_cpu() && y->dim() == 0)) return "the other operand is on another device";
  bool fits = y->dim() <= x.dim() && (is_batched(x) || !is_batched(*y));
  for (int64_t d = -y->dim(); fits && d < 0; ++d)
    fits = equal(y->sym_size(d), 1) || equal(y->sym_size(d), x.sym_size(d));
  return fits ? nullptr : "the result has another shape";
}

// Why autograd cannot give x a new history, or null.
const char* fixed_history(const Tensor& x) {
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

void require_no(const Op& op, const char* reason) {
  TORCH_CHECK(!reason, op.title(), "_: cannot overwrite ", op.input_name(0), ": ", reason);
}

void leave_first_argument(const Op& op, Stack& stack) { torch::jit::drop(stack, op.argument_count() - 1); }

void on_device(const Op& op, Stack& stack) {
  require_no(op, misfit(op, op.arguments_on(stack)));
  const Tensor &x = op.arguments_on(stack)[0].toTensor(), *y = other_tensor(op, op.arguments_on(stack));
  if (y && (x.is_cpu() || x.is_cuda()) && may_overlap_in_part(x, *y)) {
    torch::jit::peek(stack, 1, op.argument_count()) = y->clone();
  }
  if (run_if_complex(op, stack, "_")) return;
  overwrite(op, op.arguments_on(stack));
  leave_first_argument(op, stack);
}

// For transforms, subclasses and forward mode, which all know how to copy.
void through_copy(const Op& op, Stack& stack) {
  require_no(op, misfit(op, op.arguments_on(stack)));
  Stack arguments = op.arguments_on(stack).vec();
  const Tensor x = arguments[0].toTensor();
  for (IValue& argument : arguments) {  // the op may save either, and the second may be a view of the first
    if (argument.isTensor() && at::GradMode::is_enabled()) argument = argument.toTensor().clone();
  }
  x.copy_(op.call(std::move(arguments))[0].toTensor());
  leave_first_argument(op, stack);
}

bool needs_copy(const Tensor& x) {
  return x.unsafeGetTensorImpl()->is_python_dispatch() || x._fw_grad(kLevel).defined() || x.is_complex();
}

void with_autograd(const Op& op, const c10::OperatorHandle& handle, c10::DispatchKeySet keys, Stack& stack) {
  const auto run_below_autograd = [&] {
    const at::AutoDispatchBelowAutograd guard;
    handle.redispatchBoxed(keys & c10::after_autograd_keyset, &stack);
  };
  const Arguments given = op.arguments_on(stack);
  const Tensor x = given[0].toTensor(), *y = other_tensor(op, given);
  if (!is_dense(x) || (y && !is_dense(*y))) return run_below_autograd();  // which raises
  const bool needs_grad = operands_with_grad(op, given) != 0;
  if (needs_grad) require_no(op, fixed_history(x));
  if (x.is_complex() && !needs_grad && !x._fw_grad(kLevel).defined() && !(y && y->_fw_grad(kLevel).defined()))
    return run_below_autograd();
  if (c10::impl::tls_is_dispatch_key_included(DispatchKey::FuncTorchDynamicLayerBackMode) || needs_copy(x) ||
      (y && needs_copy(*y))) {
    return through_copy(op, stack);
  }
  if (!needs_grad) return run_below_autograd();

  Stack arguments = given.vec();
  const auto node = node_for(op, given);
  if (operands_read(*node) & rules::kX) arguments[0] = x.clone();
  if (operands_read(*node) & rules::kY && y && y->is_alias_of(x)) arguments[1] = y->clone();
  run_below_autograd();
  torch::autograd::impl::rebase_history(x, {node, node->add_input_metadata(x)});
  save(*node, arguments, x, /*may_save_output=*/false);  // the next in-place op would spoil it
}

bool is_safe(const Op& op, Arguments arguments) {
  if (op.form == kNumberX || misfit(op, arguments)) return false;
  const int with_grad = operands_with_grad(op, arguments);
  for (int k = 0; k < op.input_count(); ++k) {
    if (with_grad >> k & 1 && op.rule.info.reads[k] & rules::kX) return false;
  }
  return with_grad == 0 || !fixed_history(arguments[0].toTensor());
}

std::string mutating_signature(const Op& op) {
  const std::string plain = signature(op);
  return op.form == kNumberX ? plain : "(Tensor(a!)" + plain.substr(std::strlen("(Tensor")) + "(a!)";
}

Handle define_kernels(torch::Library& library, const Op& op) {
  const std::string name = full_name(op.name + "_", op.overload);
  library.def((name + mutating_signature(op)).c_str(), {at::Tag::pt2_compliant_tag});
  const Handle handle = find_handle(op.name + "_", op.overload);
  implement_on_devices(library, name, [&op](c10::DispatchKeySet, Stack& stack) { on_device(op, stack); });
  implement(library, name, DispatchKey::ADInplaceOrView, [handle](c10::DispatchKeySet keys, Stack& stack) {
    const at::AutoDispatchBelowADInplaceOrView guard;
    handle->redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, &stack);
    torch::autograd::impl::bump_version(stack.back().toTensor());
  });
  implement(library, name, DispatchKey::Autograd,
            [&op, handle](c10::DispatchKeySet keys, Stack& stack) { with_autograd(op, *handle, keys, stack); });
  for (const DispatchKey key :
       {DispatchKey::Functionalize, DispatchKey::FuncTorchBatchedDecomposition, DispatchKey::Batched}) {
    implement(library, name, key, [&op](c10::DispatchKeySet, Stack& stack) { through_copy(op, stack); });
  }
  return handle;
}

}  // namespace

void define_in_place_ops(torch::Library& library) {
  for (const char* name : kRules) {
    for (const Op* op : find_rule(name).ops[rules::kForward]) {
      if (!op) continue;
      const Handle in_place = op->form == kNumberX ? nullptr : define_kernels(library, *op);
      define_composite(library, full_name("_" + op->name + "_if_safe", op->overload), mutating_signature(*op),
                       [op, in_place](Stack arguments) {
                         (is_safe(*op, arguments) ? in_place : op->handle)->callBoxed(arguments);
                         return arguments;
                       });
    }
  }
}

}  // namespace gradops::ops
