#include "ops/core/types.h"

#include <ATen/autocast_mode.h>
#include <ATen/native/TypeProperties.h>
#include <ATen/ops/scalar_tensor.h>
#include <c10/core/DefaultDtype.h>

#include "ops/core/call.h"

namespace gradops::ops::inline core {
namespace {

at::native::ResultTypeState joined(const at::native::ResultTypeState& state, const IValue& operand) {
  return operand.isTensor() ? at::native::update_result_type_state(operand.toTensor(), state)
                            : at::native::update_result_type_state(operand.toScalar(), state);
}

// The usual case, in which nothing is to promote.
std::optional<at::ScalarType> one_full_float_type(const Op& op, Arguments arguments) {
  std::optional<at::ScalarType> common;
  for (size_t k = 0; k < op.operands.size(); ++k) {
    if (arguments[k].isDouble() || arguments[k].isInt()) continue;
    if (!arguments[k].isTensor() || op.operands[k].type) return std::nullopt;
    const at::ScalarType type = arguments[k].toTensor().scalar_type();
    if ((type != at::kFloat && type != at::kDouble) || type != common.value_or(type)) return std::nullopt;
    if (arguments[k].toTensor().unsafeGetTensorImpl()->is_wrapped_number()) return std::nullopt;
    common = type;
  }
  return common;
}

c10::OperatorHandle overload_for_tensors(const std::string& name) {
  for (const char* overload : {"Tensor_Tensor", "Tensor"}) {
    if (const auto handle = c10::Dispatcher::singleton().findSchema({name, overload})) return *handle;
  }
  return c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), "");
}

GRADOPS_RARE void run_in_aten(const Op& op, Stack& stack, const char* suffix) {
  const Arguments given = op.arguments_on(stack), operands = given.slice(0, op.operands.size());
  for (size_t k = 0; k < operands.size(); ++k) {
    if (operands[k].isTensor()) check_storage(op, op.operands[k].name, operands[k].toTensor());
  }
  const c10::OperatorHandle aten = overload_for_tensors(op.for_complex + suffix);
  const Tensor& some = std::find_if(operands.begin(), operands.end(), std::mem_fn(&IValue::isTensor))->toTensor();
  Stack arguments;
  for (const IValue& x : operands) {
    arguments.push_back(x.isTensor() ? x : at::scalar_tensor(x.toScalar(), some.options().dtype(promote(operands))));
  }
  for (const c10::Argument& wanted : c10::ArrayRef(aten.schema().arguments()).slice(operands.size())) {
    const IValue* option = op.find_option(wanted.name(), given);
    arguments.push_back(option ? *option : wanted.default_value().value());
  }
  aten.callBoxed(arguments);
  torch::jit::drop(stack, given.size());
  stack.insert(stack.end(), arguments.begin(), arguments.end());
}

}  // namespace

std::optional<kernels::Type> kernel_type(at::ScalarType type) {
  using enum kernels::Type;
  constexpr std::pair<at::ScalarType, kernels::Type> known[] = {
      {at::kFloat, kFloat32}, {at::kDouble, kFloat64}, {at::kBFloat16, kBFloat16}, {at::kHalf, kFloat16},
      {at::kLong, kInt64},    {at::kInt, kInt32},      {at::kShort, kInt16},       {at::kChar, kInt8},
      {at::kUInt64, kUInt64}, {at::kUInt32, kUInt32},  {at::kUInt16, kUInt16},     {at::kByte, kUInt8},
      {at::kBool, kBool}};
  for (const auto& [theirs, ours] : known) {
    if (theirs == type) return ours;
  }
  return std::nullopt;
}

c10::Scalar unwrap_number(const Tensor& wrapped) {
  if (!wrapped.has_storage()) return wrapped.item();  // torch.func has wrapped it again
  if (wrapped.scalar_type() == at::kDouble) return *wrapped.const_data_ptr<double>();
  if (wrapped.scalar_type() == at::kBool) return *wrapped.const_data_ptr<bool>();
  return *wrapped.const_data_ptr<int64_t>();
}

at::ScalarType promote(Arguments operands) {
  at::native::ResultTypeState state;
  for (const IValue& operand : operands) state = joined(state, operand);
  return at::native::result_type(state);
}

GRADOPS_RARE static at::ScalarType promoted_type(const Op& op, Arguments arguments) {
  at::native::ResultTypeState state;
  std::optional<at::ScalarType> first;
  for (size_t k = 0; k < op.operands.size(); ++k) {
    const Slot& slot = op.operands[k];
    const auto type = arguments[k].isTensor() ? arguments[k].toTensor().scalar_type() : arguments[k].toScalar().type();
    if (!slot.type && !first) first = type;
    const bool is_uniform =
        type == first && at::isFloatingType(type) && (op.takes_halves || c10::elementSize(type) > 2);
    TORCH_CHECK_TYPE(slot.type ? type == slot.type : kernel_type(type) && (op.promotes || is_uniform), op.title, ": ",
                     slot.name, " has the type ", type, ", which this op does not support");
    if (!slot.type) state = joined(state, arguments[k]);
  }
  const at::ScalarType type = at::native::result_type(state);
  if (at::isFloatingType(type)) return type;
  if (!op.keeps_integers) return c10::get_default_dtype_as_scalartype();
  // Integer kernels compute in int64, which holds every type but these.
  TORCH_CHECK_TYPE(type != at::kBool && type != at::kUInt64, op.title, ": the operands have the type ", type,
                   ", which this op does not support");
  return type;
}

at::ScalarType output_type(const Op& op, Arguments arguments) {
  const std::optional<at::ScalarType> type = one_full_float_type(op, arguments);
  return type ? *type : promoted_type(op, arguments);
}

void autocast(const Op& op, c10::DispatchKeySet keys, Stack& stack) {
  const c10::DispatchKey key = keys.highestPriorityTypeId();
  const c10::DeviceType device = key == c10::DispatchKey::AutocastCPU ? at::kCPU : at::kCUDA;
  const bool lowers = op.autocast == Autocast::kLowerPrecision;
  const at::ScalarType type = lowers ? at::autocast::get_autocast_dtype(device) : at::kFloat;
  const c10::impl::ExcludeDispatchKeyGuard guard(key);
  const auto is_float32 = [](const IValue& x) {
    return x.isTensor() && x.toTensor().is_cuda() && x.toTensor().scalar_type() == at::kFloat;
  };
  const auto first = stack.end() - op.arity();
  if (op.autocast != Autocast::kWidestOnCuda || std::any_of(first, stack.end(), is_float32)) {
    for (auto argument = first; argument != stack.end(); ++argument) {
      if (argument->isTensor()) *argument = at::autocast::cached_cast(type, argument->toTensor(), device);
    }
  }
  op.handle->callBoxed(stack);
}

bool run_if_complex(const Op& op, Stack& stack, const char* suffix) {
  if (op.for_complex.empty()) return false;
  const auto is_complex = [](const IValue& x) {
    return x.isTensor() ? x.toTensor().is_complex() : x.isComplexDouble();
  };
  if (std::ranges::none_of(op.arguments_on(stack).slice(0, op.operands.size()), is_complex)) return false;
  run_in_aten(op, stack, suffix);
  return true;
}

}  // namespace gradops::ops::inline core
