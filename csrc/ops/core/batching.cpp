#include "ops/core/batching.h"

#include "ops/core/batched_tensors.h"
#include "ops/core/python.h"
#include "ops/core/types.h"

namespace gradops::ops::inline core {
namespace {

// Calls the op once. `physical` has each batched operand with its `batch_dims` in front, and is undefined for the
// others.
Tensors call_on_batch(const KernelOp& op, const Stack& logical, const Tensors& physical, int64_t batch_dims) {
  c10::SmallVector<size_t, 4> ranks;
  for (size_t k = 0; k < physical.size(); ++k)
    ranks.push_back(logical[k].isTensor() ? op.broadcast_shape(k, logical).size() : 0);
  Stack arguments = logical;
  for (size_t k = 0; k < physical.size(); ++k) {
    if (!physical[k].defined()) continue;
    // With a batch dimension, a 0-d tensor would weigh more in type promotion than it should.
    Tensor x = op.promotes && physical[k].dim() == batch_dims ? physical[k].to(output_type(op, logical)) : physical[k];
    for (size_t rank = ranks[k]; rank < std::ranges::max(ranks); ++rank) x = x.unsqueeze(batch_dims);
    arguments[k] = std::move(x);
  }
  return op.call(std::move(arguments));
}

}  // namespace

void batch(const KernelOp& op, Stack& stack) {
  const c10::impl::ExcludeDispatchKeyGuard below_vmap(c10::DispatchKey::FuncTorchBatched);
  TORCH_CHECK(vmap_level, op.title, ": vmap needs `import gradops`");
  const int64_t level = vmap_level();
  const Stack logical = torch::jit::pop(stack, op.arity());
  Tensors physical(op.operands.size());
  for (size_t k = 0; k < physical.size(); ++k) {
    const auto* batched = logical[k].isTensor() ? at::functorch::maybeGetBatchedImpl(logical[k].toTensor()) : nullptr;
    if (!batched || batched->level() != level) continue;
    physical[k] = batched->bdim() == 0 ? batched->value() : batched->value().movedim(batched->bdim(), 0);
  }
  const bool is_batched = std::ranges::any_of(physical, &Tensor::defined);
  for (const Tensor& output : call_on_batch(op, logical, physical, 1)) {
    stack.emplace_back(is_batched ? at::functorch::makeBatched(output, 0, level) : output);
  }
}

void batch_in_older_vmap(const KernelOp& op, Stack& stack) {
  const Stack logical = torch::jit::pop(stack, op.arity());
  const auto is_batched = [&](size_t k) { return logical[k].isTensor() && at::isBatchedTensor(logical[k].toTensor()); };
  std::vector<Tensor> batched;
  for (size_t k = 0; k < op.operands.size(); ++k) {
    if (is_batched(k)) batched.push_back(logical[k].toTensor());
  }
  const auto views = at::MultiBatchVmapTransform::logicalToPhysical(batched);
  Tensors physical;
  for (size_t k = 0, next = 0; k < op.operands.size(); ++k)
    physical.push_back(is_batched(k) ? views[next++].tensor() : Tensor());
  for (const Tensor& output : call_on_batch(op, logical, physical, views[0].numBatchDims())) {
    stack.emplace_back(views[0].getPhysicalToLogicalMap().apply(output));
  }
}

}  // namespace gradops::ops::inline core
