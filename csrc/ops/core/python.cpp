#include "ops/core/python.h"

#include "ops/core/kernel_op.h"

namespace gradops::ops::inline core {

std::vector<Description> describe_kernel_ops() {
  const auto shapes_of = [](const std::vector<Slot>& slots) {
    std::vector<std::string> shapes;
    for (const Slot& slot : slots) shapes.emplace_back(slot.shape);
    return shapes;
  };
  std::vector<Description> all;
  for (const auto& [_, op] : kernel_ops()) {
    all.push_back(
        {op->name, op->overload, op->kind(), shapes_of(op->operands), shapes_of(op->outputs), op->is_linear_in_first});
  }
  return all;
}

}  // namespace gradops::ops::inline core
