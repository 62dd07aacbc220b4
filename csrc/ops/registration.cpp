#include "ops/registration.h"

#include "cuda/run.h"

namespace gradops::ops {
namespace {

using c10::DispatchKey;

struct BoxedKernel : c10::OperatorKernel {
  explicit BoxedKernel(BoxedFunction function) : function(std::move(function)) {}
  void operator()(const c10::OperatorHandle&, c10::DispatchKeySet keys, Stack* stack) { function(keys, *stack); }
  BoxedFunction function;
};

}  // namespace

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
  library.def(std::move(schema), {at::Tag::pt2_compliant_tag});
  for (const DispatchKey key :
       {DispatchKey::CompositeImplicitAutograd, DispatchKey::FuncTorchBatchedDecomposition, DispatchKey::Batched}) {
    implement(library, name, key, [function, count](c10::DispatchKeySet, Stack& stack) {
      for (IValue& output : function(torch::jit::pop(stack, count))) stack.push_back(std::move(output));
    });
  }
}

}  // namespace gradops::ops
