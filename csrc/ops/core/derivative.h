// How an op is differentiated, in both modes.
#pragma once

#include <c10/util/FunctionRef.h>

#include "ops/core/op.h"

namespace gradops::ops::inline core {

// What a derivative may read of the call that it differentiates.
struct Context {
  Context(const Op& op, Arguments arguments, Tensors outputs, int wanted)
      : op(op), arguments(arguments.begin(), arguments.end()), outputs(std::move(outputs)), wanted(wanted) {}

  // An operand or an output. In a backward pass, raises unless a wanted gradient lists it in `reads`.
  const Tensor& operator[](std::string_view name) const;
  const IValue& option(std::string_view name) const;
  bool wants(size_t operand) const { return wanted >> operand & 1; }

  const Op& op;
  c10::SmallVector<IValue, 6> arguments;  // a tensor that was not saved is undefined
  Tensors outputs;
  int wanted;  // a bit for each operand
  // That of a wanted operand, saved or not. Null outside the autograd engine.
  c10::function_ref<c10::SymIntArrayRef(size_t operand)> shape_of;
  const Tensor* reusable_grad = nullptr;  // the first gradient, if nothing else can see it or its memory
};

// The leading operands and the leading outputs are differentiable. An undefined gradient or tangent is zero, and at
// least one is defined.
struct Derivative {
  // For each differentiable operand: the operands and outputs that its gradient reads. Only those are saved.
  std::vector<std::vector<const char*>> reads;
  // From the outputs' gradients to the operands'. Autograd sums each over what was broadcast, and casts it.
  Tensors (*backward)(const Tensors& grads, const Context&) = nullptr;
  // From the operands' tangents to the outputs'.
  Tensors (*tangents)(const Tensors& tangents, const Context&) = nullptr;
  size_t outputs = 1;
  std::vector<int> slots_read;  // `reads` as bit masks

  void find_slots(const Op& op);
  // A bit for each slot that the wanted gradients read.
  int saved_for(int wanted) const;
};

}  // namespace gradops::ops::inline core
