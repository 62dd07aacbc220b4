#include "ops/core/registration.h"

#include "backends/cuda/run.h"
#include "ops/core/types.h"

namespace gradops::ops::inline core {
namespace {

struct StackKernel : c10::OperatorKernel {
  explicit StackKernel(StackFunction function) : function(std::move(function)) {}
  void operator()(const c10::OperatorHandle&, c10::DispatchKeySet keys, Stack* stack) { function(keys, *stack); }
  StackFunction function;
};

}  // namespace

torch::CppFunction boxed(c10::DispatchKey key, StackFunction function) {
  return torch::dispatch(key,
                         torch::CppFunction::makeFromBoxedFunctor(std::make_unique<StackKernel>(std::move(function))));
}

c10::OperatorHandle declare(torch::Library& library, const std::string& schema, std::vector<at::Tag> tags) {
  c10::FunctionSchema parsed = torch::schema(schema.c_str());
  const c10::OperatorName name{"gradops::" + parsed.name(), parsed.overload_name()};
  tags.push_back(at::Tag::pt2_compliant_tag);
  library.def(std::move(parsed), std::as_const(tags));
  return c10::Dispatcher::singleton().findSchema(name).value();
}

void implement_on_devices(torch::Library& library, const std::string& name, const StackFunction& function) {
  using enum c10::DispatchKey;
  for (const auto key : {CPU, Meta, CompositeExplicitAutograd}) library.impl(name.c_str(), boxed(key, function));
  if (backends::cuda::kBuilt) library.impl(name.c_str(), boxed(CUDA, function));
}

void implement_autocast(torch::Library& library, const Op& op) {
  using enum Autocast;
  const auto add = [&](c10::DispatchKey key) {
    library.impl(op.full_name().c_str(),
                 boxed(key, [&op](c10::DispatchKeySet keys, Stack& stack) { autocast(op, keys, stack); }));
  };
  if (op.autocast == kNone) return;
  if (op.autocast != kFloat32OnCpu) add(c10::DispatchKey::AutocastCUDA);
  if (op.autocast != kFloat32OnCuda && op.autocast != kWidestOnCuda) add(c10::DispatchKey::AutocastCPU);
}

c10::OperatorHandle define_composite(torch::Library& library, const std::string& schema,
                                     const std::function<Stack(Stack)>& function) {
  using enum c10::DispatchKey;
  const c10::OperatorHandle handle = declare(library, schema);
  const auto kernel = [function, count = handle.schema().arguments().size()](c10::DispatchKeySet, Stack& stack) {
    for (IValue& output : function(torch::jit::pop(stack, count))) stack.push_back(std::move(output));
  };
  std::vector keys{CompositeImplicitAutograd, FuncTorchBatchedDecomposition, Batched};
  if (handle.schema().is_mutable()) keys.push_back(Functionalize);
  for (const auto key : keys) library.impl(schema.substr(0, schema.find('(')).c_str(), boxed(key, kernel));
  return handle;
}

}  // namespace gradops::ops::inline core
