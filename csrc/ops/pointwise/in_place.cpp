// The ops behind gradops.inplace. They run the kernels, and record the autograd node, of their out-of-place namesakes.
#include "ops/pointwise/in_place.h"

#include <ATen/core/LegacyTypeDispatch.h>

#include "ops/autograd/modes.h"
#include "ops/core/registration.h"
#include "ops/core/types.h"
#include "ops/pointwise/overwrite.h"

namespace gradops::ops::pointwise {
namespace {

void require_no(const RuleOp& op, const char* reason) {
  TORCH_CHECK(!reason, op.title, "_: cannot overwrite ", op.operands[0].name, ": ", reason);
}

void leave_first_argument(const RuleOp& op, Stack& stack) { torch::jit::drop(stack, op.arity() - 1); }

void on_device(const RuleOp& op, Stack& stack) {
  require_no(op, why_result_cannot_fit(op, op.arguments_on(stack)));
  if (const Tensor x = op.arguments_on(stack)[0].toTensor(); x.is_complex()) {
    for (auto y = stack.end() - op.arity() + 1; y != stack.end(); ++y) {
      if (y->isTensor() && y->toTensor().is_alias_of(x)) *y = y->toTensor().clone();
    }
  }
  if (run_if_complex(op, stack, "_")) return;
  overwrite_memory(op, op.arguments_on(stack));
  leave_first_argument(op, stack);
}

void through_copy(const RuleOp& op, Stack& stack) {
  require_no(op, why_result_cannot_fit(op, op.arguments_on(stack)));
  overwrite_by_copy(op, op.arguments_on(stack));
  leave_first_argument(op, stack);
}

void with_autograd(const RuleOp& op, const c10::OperatorHandle& handle, c10::DispatchKeySet keys, Stack& stack) {
  const auto run_below_autograd = [&] {
    const at::AutoDispatchBelowAutograd guard;
    handle.redispatchBoxed(keys & c10::after_autograd_keyset, &stack);
  };
  const Arguments given = op.arguments_on(stack);
  const auto is_bad = [](const IValue& x) { return x.isTensor() && !is_dense(x.toTensor()); };
  if (std::ranges::any_of(given, is_bad)) return run_below_autograd();  // which raises
  const bool needs_grad = operands_with_grad(op, given) != 0;
  if (needs_grad) require_no(op, why_history_is_fixed(given[0].toTensor()));
  if (must_copy(op, given) || (needs_grad && given[0].toTensor().is_complex())) return through_copy(op, stack);
  if (!needs_grad) return run_below_autograd();
  // Not derivative_for(): the next in-place op would spoil a saved output.
  record_overwrite(op, op.derivative, given.vec(), run_below_autograd);
}

bool is_safe(const RuleOp& op, Arguments arguments) {
  if (op.scalars == kScalarX || why_result_cannot_fit(op, arguments)) return false;
  const int with_grad = operands_with_grad(op, arguments);
  return with_grad == 0 || (!op.derivative.saved_for(with_grad)[0] && !why_history_is_fixed(arguments[0].toTensor()));
}

std::string mutating_signature(const RuleOp& op) {
  const std::string plain = op.signature();
  return op.scalars == kScalarX ? plain : "(Tensor(a!)" + plain.substr(std::strlen("(Tensor")) + "(a!)";
}

c10::OperatorHandle define_overwriting(torch::Library& library, const RuleOp& op) {
  using enum c10::DispatchKey;
  const std::string name = Op{op.name + "_", op.overload}.full_name();
  const c10::OperatorHandle handle = declare(library, name + mutating_signature(op));
  const auto add = [&](c10::DispatchKey key, StackFunction function) {
    library.impl(name.c_str(), boxed(key, function));
  };
  implement_on_devices(library, name, [&op](c10::DispatchKeySet, Stack& stack) { on_device(op, stack); });
  add(ADInplaceOrView, [handle](c10::DispatchKeySet keys, Stack& stack) {
    const at::AutoDispatchBelowADInplaceOrView guard;
    handle.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, &stack);
    torch::autograd::impl::bump_version(stack.back().toTensor());
  });
  add(Autograd, [&op, handle](c10::DispatchKeySet keys, Stack& stack) { with_autograd(op, handle, keys, stack); });
  for (const auto key : {Functionalize, FuncTorchBatchedDecomposition, Batched}) {
    add(key, [&op](c10::DispatchKeySet, Stack& stack) { through_copy(op, stack); });
  }
  return handle;
}

}  // namespace

void define_in_place(torch::Library& library, const RuleOp& op) {
  const c10::OperatorHandle in_place = op.scalars == kScalarX ? *op.handle : define_overwriting(library, op);
  const std::string name = Op{"_" + op.name + "_if_safe", op.overload}.full_name();
  define_composite(library, name + mutating_signature(op), [&op, in_place](Stack arguments) {
    (is_safe(op, arguments) ? in_place : *op.handle).callBoxed(arguments);
    return arguments;
  });
}

}  // namespace gradops::ops::pointwise
