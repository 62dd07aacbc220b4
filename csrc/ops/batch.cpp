// The batching rule of `is_grads_batched`, which uses torch's older vmap. The rule of torch.func's vmap is in
// python/gradops/_vmap.py, because its C++ headers include one that torch does not ship.
#include <ATen/LegacyVmapTransforms.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "ops/op.h"

namespace gradops::ops {

void batch(const c10::OperatorHandle& op, at::ScalarType type, Stack& stack) {
  Stack arguments = torch::jit::pop(stack, op.schema().arguments().size());
  std::vector<Tensor> tensors;
  int64_t rank = 0;
  for (const IValue& argument : arguments) {
    if (!argument.isTensor()) continue;
    // With a batch dimension, a 0-d tensor would weigh more in type promotion than it should.
    const Tensor& tensor = argument.toTensor();
    if (at::isBatchedTensor(tensor)) tensors.push_back(tensor.dim() == 0 ? tensor.to(type) : tensor);
    rank = std::max(rank, tensor.dim());
  }
  auto views = at::MultiBatchVmapTransform::logicalToPhysical(tensors);  // all batch dimensions, in front
  auto view = views.begin();
  for (IValue& argument : arguments) {
    if (!argument.isTensor() || !at::isBatchedTensor(argument.toTensor())) continue;
    Tensor physical = view->tensor();
    for (int64_t dims = argument.toTensor().dim(); dims < rank; ++dims)
      physical = physical.unsqueeze(view->numBatchDims());
    argument = physical;
    ++view;
  }
  op.callBoxed(arguments);
  for (const IValue& output : arguments) {
    stack.emplace_back(views[0].getPhysicalToLogicalMap().apply(output.toTensor()));
  }
}

}  // namespace gradops::ops
