#include "ops/types.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/native/TypeProperties.h>
#include <ATen/ops/scalar_tensor.h>
#include <c10/core/DefaultDtype.h>

namespace gradops::ops {
namespace {

bool is_complex(const IValue& input) {
  return input.isTensor() ? input.toTensor().is_complex() : input.isComplexDouble();
}

c10::OperatorHandle namesake(const Op& op, const char* suffix) {
  const std::string name = std::string("aten::") + op.rule.info.name + suffix;
  for (const char* overload : {"Tensor_Tensor", "Tensor"}) {
    if (const auto handle = c10::Dispatcher::singleton().findSchema({name, overload})) return *handle;
  }
  return c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), "");
}

}  // namespace

at::ScalarType promote(Arguments inputs) {
  at::native::ResultTypeState state;
  for (const IValue& input : inputs) {
    state = input.isTensor() ? at::native::update_result_type_state(input.toTensor(), state)
                             : at::native::update_result_type_state(input.toScalar(), state);
  }
  return at::native::result_type(state);
}

std::optional<Type> plan_type(at::ScalarType type) {
  constexpr std::pair<at::ScalarType, Type> known[] = {
      {at::kFloat, Type::kFloat32}, {at::kDouble, Type::kFloat64}, {at::kBFloat16, Type::kBFloat16},
      {at::kHalf, Type::kFloat16},  {at::kLong, Type::kInt64},     {at::kInt, Type::kInt32},
      {at::kShort, Type::kInt16},   {at::kChar, Type::kInt8},      {at::kUInt64, Type::kUInt64},
      {at::kUInt32, Type::kUInt32}, {at::kUInt16, Type::kUInt16},  {at::kByte, Type::kUInt8},
      {at::kBool, Type::kBool}};
  for (const auto& [theirs, ours] : known) {
    if (theirs == type) return ours;
  }
  return std::nullopt;
}

at::ScalarType output_type(const Op& op, Arguments arguments) {
  const Arguments inputs = arguments.slice(0, op.input_count());
  for (int k = 0; k < op.input_count(); ++k) {
    const auto type = inputs[k].isTensor() ? inputs[k].toTensor().scalar_type() : inputs[k].toScalar().type();
    TORCH_CHECK_TYPE(plan_type(type), op.title(), ": ", op.input_name(k), " has the type ", type,
                     ", which this op does not support");
  }
  const at::ScalarType type = promote(inputs);
  if (at::isFloatingType(type)) return type;
  if (!op.rule.has_integer || op.pass != rules::kForward) return c10::get_default_dtype_as_scalartype();
  // Integer kernels compute in int64, which holds every type but these.
  TORCH_CHECK_TYPE(type != at::kBool && type != at::kUInt64, op.title(), ": the operands have the type ", type,
                   ", which this op does not support");
  return type;
}

bool run_if_complex(const Op& op, Stack& stack, const char* suffix) {
  const Arguments inputs = op.arguments_on(stack).slice(0, op.input_count());
  if (!op.rule.info.complex || op.pass != rules::kForward || std::none_of(inputs.begin(), inputs.end(), is_complex)) {
    return false;
  }
  if (op.form != kTensors) {
    const auto options = inputs[op.form == kNumberX].toTensor().options().dtype(promote(inputs));
    IValue& number = torch::jit::peek(stack, op.form == kNumberY, op.argument_count());
    number = at::scalar_tensor(number.toScalar(), options);
  }
  namesake(op, suffix).callBoxed(stack);
  return true;
}

}  // namespace gradops::ops
