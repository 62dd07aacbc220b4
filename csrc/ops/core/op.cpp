#include "ops/core/op.h"

namespace gradops::ops::inline core {

std::string Op::signature() const {
  std::vector<std::string> taken;
  for (const Slot& slot : operands) taken.push_back(c10::str(slot.is_python_number ? "Scalar " : "Tensor ", slot.name));
  if (!options.empty()) taken.push_back(options);
  const std::string returned = c10::Join(", ", std::vector<std::string>(outputs.size(), "Tensor"));
  return "(" + c10::Join(", ", taken) + ") -> " + (outputs.size() == 1 ? returned : "(" + returned + ")");
}

const IValue* Op::find_option(std::string_view wanted, Arguments arguments) const {
  for (size_t k = operands.size(); k < arguments.size(); ++k) {
    if (declared()[k].name() == wanted) return &arguments[k];
  }
  return nullptr;
}

size_t Op::slot_named(std::string_view wanted) const {
  for (size_t k = 0; k < operands.size() + outputs.size(); ++k) {
    if ((k < operands.size() ? operands[k] : outputs[k - operands.size()]).name == wanted) return k;
  }
  TORCH_CHECK(false, title, " has no operand or output named ", wanted);
}

GRADOPS_RARE void Op::complete(Stack& arguments) const {
  TORCH_CHECK(arguments.size() <= arity(), title, ": too many arguments for ", handle->schema());
  while (arguments.size() < arity()) {
    const c10::Argument& next = declared()[arguments.size()];
    TORCH_CHECK(next.default_value(), title, ": the argument ", next.name(), " is missing");
    arguments.push_back(*next.default_value());
  }
}

Tensors call_public(const char* name, Stack arguments) {
  c10::Dispatcher::singleton().findSchemaOrThrow(name, "").callBoxed(arguments);
  return tensors_of(arguments);
}

Tensors tensors_of(Arguments values) {
  Tensors tensors;
  for (const IValue& value : values) tensors.push_back(value.toTensor());
  return tensors;
}

}  // namespace gradops::ops::inline core
