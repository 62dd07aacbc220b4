#include "ops/pointwise/lists.h"

#include "ops/autograd/define.h"

namespace gradops::ops::pointwise {

Op with_slots_of(const graph::Graph& graph, Op op) {
  for (const bool is_number : graph.is_number)
    op.operands.push_back({.name = "an input", .is_python_number = is_number});
  for (const graph::Output& output : graph.outputs) op.outputs.push_back({.name = "an output", .type = output.type});
  return op;
}

Stack operands_among(const Op& op, Arguments given) {
  Arguments lists[] = {given[0].toListRef(), given[1].toListRef()};
  const size_t numbers = std::ranges::count_if(op.operands, &Slot::is_python_number);
  TORCH_CHECK_VALUE(lists[0].size() == op.operands.size() - numbers && lists[1].size() == numbers, op.title,
                    ": the graph takes ", op.operands.size() - numbers, " tensors and ", numbers, " numbers, but got ",
                    lists[0].size(), " and ", lists[1].size());
  Stack flat;
  flat.reserve(op.operands.size());
  for (const Slot& slot : op.operands) {
    Arguments& list = lists[slot.is_python_number];
    flat.push_back(list[0]), list = list.slice(1);
  }
  return flat;
}

void dispatch_lists(const KernelOp& op, Stack& stack, std::optional<c10::DispatchKeySet> below, Arguments constants) {
  c10::List<Tensor> tensors;
  c10::List<double> numbers;
  for (IValue& x : torch::jit::pop(stack, op.operands.size()))
    x.isTensor() ? tensors.push_back(std::move(x).toTensor()) : numbers.push_back(x.toScalar().toDouble());
  torch::jit::push(stack, std::move(tensors), std::move(numbers));
  stack.insert(stack.end(), constants.begin(), constants.end());
  op.KernelOp::dispatch(stack, below);
  const IValue outputs = torch::jit::pop(stack);
  stack.insert(stack.end(), outputs.toListRef().begin(), outputs.toListRef().end());
}

c10::OperatorHandle define_on_lists(torch::Library& library, const char* name, const char* constants, FindOp find) {
  const c10::OperatorHandle handle =
      declare(library, c10::str(name, "(Tensor[] inputs, float[] numbers, ", constants, ") -> Tensor[]"));
  const size_t count = handle.schema().arguments().size();
  implement_generic_kernels(library, name, [=](GenericKernel kernel) {
    return [=](c10::DispatchKeySet keys, Stack& stack) {
      const Stack given = torch::jit::pop(stack, count);
      const std::shared_ptr<const KernelOp> op = find(Arguments(given).slice(2));
      Stack flat = operands_among(*op, given);
      kernel(*op, keys, flat);
      c10::List<Tensor> outputs;
      for (IValue& output : flat) outputs.push_back(std::move(output).toTensor());
      stack.emplace_back(std::move(outputs));
    };
  });
  return handle;
}

}  // namespace gradops::ops::pointwise
