#include "ops/registration.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include "cuda/run.h"
#include "ops/parameters.h"

namespace gradops::ops {
namespace {

using c10::DispatchKey;

struct BoxedKernel : c10::OperatorKernel {
  explicit BoxedKernel(BoxedFunction function) : function(std::move(function)) {}
  void operator()(const c10::OperatorHandle&, c10::DispatchKeySet keys, Stack* stack) { function(keys, *stack); }
  BoxedFunction function;
};

}  // namespace

std::string full_name(const std::string& name, const std::string& overload) {
  return overload.empty() ? name : name + "." + overload;
}

std::string signature(const Op& op) {
  const rules::Info& info = op.rule.info;
  std::string text = op.pass == rules::kForward ? "(" : "(Tensor grad, ";
  for (int k = 0; k < info.operand_count(); ++k) {
    text += std::string(k ? ", " : "") + (is_number(op.form, k) ? "Scalar " : "Tensor ") + info.operands[k];
  }
  for (int k = 0; k < info.parameter_count(); ++k) text += ", " + parameter_schema(info.parameters[k]);
  return text + (op.output_count() == 1 ? ") -> Tensor" : ") -> (Tensor, Tensor)");
}

std::shared_ptr<c10::OperatorHandle> find_handle(const std::string& name, const std::string& overload) {
  return std::make_shared<c10::OperatorHandle>(
      c10::Dispatcher::singleton().findSchemaOrThrow(("gradops::" + name).c_str(), overload.c_str()));
}

void implement(torch::Library& library, const std::string& name, DispatchKey key, BoxedFunction function) {
  auto kernel = torch::CppFunction::makeFromBoxedFunctor(std::make_unique<BoxedKernel>(std::move(function)));
  library.impl(name.c_str(), torch::dispatch(key, std::move(kernel)));
}

void implement_on_devices(torch::Library& library, const std::string& name, const BoxedFunction& function) {
  for (const DispatchKey key : {DispatchKey::CPU, DispatchKey::Meta, DispatchKey::CompositeExplicitAutograd}) {
    implement(library, name, key, function);
  }
  if (cuda::kBuilt) implement(library, name, DispatchKey::CUDA, function);
}

void define_composite(torch::Library& library, const std::string& name, const std::string& signature,
                      const std::function<Stack(Stack)>& function) {
  c10::FunctionSchema schema = torch::schema((name + signature).c_str());
  const size_t count = schema.arguments().size();
  std::vector keys{DispatchKey::CompositeImplicitAutograd, DispatchKey::FuncTorchBatchedDecomposition,
                   DispatchKey::Batched};
  if (schema.is_mutable()) keys.push_back(DispatchKey::Functionalize);
  library.def(std::move(schema), {at::Tag::pt2_compliant_tag});
  for (const DispatchKey key : keys) {
    implement(library, name, key, [function, count](c10::DispatchKeySet, Stack& stack) {
      for (IValue& output : function(torch::jit::pop(stack, count))) stack.push_back(std::move(output));
    });
  }
}

}  // namespace gradops::ops
