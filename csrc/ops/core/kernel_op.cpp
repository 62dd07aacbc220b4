#include "ops/core/kernel_op.h"

#include "ops/core/types.h"

namespace gradops::ops::inline core {

KernelOp::KernelOp(Op op, Derivative given) : Op(std::move(op)), derivative(std::move(given)) {
  derivative.find_slots(*this);
}

void KernelOp::dispatch(Stack& stack, std::optional<c10::DispatchKeySet> below) const {
  below ? handle->redispatchBoxed(*below, &stack) : handle->callBoxed(stack);
}

GRADOPS_HOT Tensors KernelOp::call(Stack arguments) const {
  if (arguments.size() != arity()) complete(arguments);
  dispatch(arguments);
  Tensors results;
  for (IValue& result : arguments) results.push_back(std::move(result).toTensor());
  return results;
}

std::unordered_map<std::string, const KernelOp*>& kernel_ops() {
  static auto* ops = new std::unordered_map<std::string, const KernelOp*>;
  return *ops;
}

const KernelOp& kernel_op(const std::string& full_name) {
  const auto found = kernel_ops().find(full_name);
  TORCH_CHECK(found != kernel_ops().end(), "gradops has no op with kernels named ", full_name);
  return *found->second;
}

GRADOPS_HOT void compute(const KernelOp& op, Stack& stack) {
  if (run_if_complex(op, stack)) return;
  const Call call(op, op.arguments_on(stack));
  for (size_t k = 0; k < op.operands.size() && !op.promotes; ++k) {
    TORCH_CHECK(call.operand(k).device() == call.device, op.title, ": takes tensors on one device");
  }
  const KernelOp::Layouts layouts = op.lay_out(call);
  Tensors outputs;
  for (const Slot& slot : op.outputs) {
    outputs.push_back(layouts[outputs.size() % layouts.size()].allocate(slot.type.value_or(call.type), call.device));
  }
  const auto has_elements = [](const Tensor& output) { return output.numel() > 0; };
  if (!call.device.is_meta() && std::any_of(outputs.begin(), outputs.end(), has_elements)) op.run(call, outputs);
  torch::jit::drop(stack, call.arguments.size());
  for (Tensor& output : outputs) stack.emplace_back(std::move(output));
}

void take_outputs(const Tensors& computed, Tensors& outputs) {
  for (size_t k = 0; k < computed.size(); ++k) {
    const Tensor &given = computed[k], &wanted = outputs[k];
    const bool fits =
        given.dtype() == wanted.dtype() && given.sizes() == wanted.sizes() && given.strides() == wanted.strides();
    outputs[k] = fits ? given : wanted.copy_(given);
  }
}

void read_options(Arguments options, double (&numbers)[kernels::kMostOptions]) {
  int count = 0;
  for (const IValue& option : options) {
    if (!option.isScalar()) continue;
    TORCH_CHECK(count < kernels::kMostOptions, "gradops: a plan holds at most ", kernels::kMostOptions, " options");
    numbers[count++] = option.toScalar().toDouble();
  }
}

}  // namespace gradops::ops::inline core
