// Public ops that only rearrange the arguments or the results of pointwise ones.
#pragma once

#include <functional>

#include "ops/op.h"

namespace gradops::ops {

// A gradient in its operand's shape, device and float type.
Tensor like_operand(const Tensor& gradient, const Tensor& operand);

// Runs a backward op, and makes each gradient like its operand.
Stack operand_gradients(const Op& backward, Stack arguments);

struct Composite {
  std::string name, signature;
  std::function<Stack(Stack arguments)> function;
};

// Adds an op that takes `tensors` and then `options`, and its `<name>_backward`, which takes `grad` first. Errors put
// `home` before the name.
void add_with_backward(std::vector<Composite>& composites, const char* home, const std::string& name,
                       const std::vector<const char*>& tensors, const char* options, size_t outputs,
                       std::function<Stack(Stack)> forward, std::function<Stack(Stack)> backward);

// The ops whose schemas do not follow from a rule.
std::vector<Composite> special_composites();

}  // namespace gradops::ops
