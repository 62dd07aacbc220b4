// The autocast kernel, for the rules that have a policy.
#include <ATen/autocast_mode.h>

#include "ops/op.h"

namespace gradops::ops {

void autocast(const Op& op, c10::DispatchKeySet keys, Stack& stack) {
  const c10::DispatchKey key = keys.highestPriorityTypeId();
  const c10::DeviceType device = key == c10::DispatchKey::AutocastCPU ? at::kCPU : at::kCUDA;
  const bool lowers = op.rule.info.autocast == rules::Autocast::kLowerPrecision;
  const at::ScalarType type = lowers ? at::autocast::get_autocast_dtype(device) : at::kFloat;
  const c10::impl::ExcludeDispatchKeyGuard guard(key);
  Stack arguments = torch::jit::pop(stack, op.argument_count());
  const auto is_float32 = [](const IValue& x) {
    return x.isTensor() && x.toTensor().is_cuda() && x.toTensor().scalar_type() == at::kFloat;
  };
  const bool casts = op.rule.info.autocast != rules::Autocast::kWidestOnCuda ||
                     std::any_of(arguments.begin(), arguments.end(), is_float32);
  for (IValue& argument : arguments) {
    if (casts && argument.isTensor()) argument = at::autocast::cached_cast(type, argument.toTensor(), device);
  }
  stack.push_back(op.call(std::move(arguments))[0]);
}

}  // namespace gradops::ops
