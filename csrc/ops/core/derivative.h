// How an op is differentiated, in both modes.
#pragma once

#include <c10/util/FunctionRef.h>

#include "ops/core/bit_mask.h"
#include "ops/core/op.h"

namespace gradops::ops::inline core {

// Where the zero rule does not hold, for an elementwise op or a length. ops/singular/watch.h has the words.
struct Liveness {
  Tensors witnesses;
  bool is_flat_at_zero;  // the op is a root, and its slope at 0 counts as 0
};

// What a derivative may read of the call that it differentiates.
struct Context {
  Context(const Op& op, Arguments arguments, Tensors outputs, BitMask wanted)
      : op(op), arguments(arguments.begin(), arguments.end()), outputs(std::move(outputs)), wanted(std::move(wanted)) {}

  // An operand or an output. In a backward pass, raises unless a wanted gradient lists it in `reads`.
  const Tensor& operator[](std::string_view name) const;
  const IValue& option(std::string_view name) const;
  bool wants(size_t operand) const { return wanted[operand]; }

  const Op& op;
  c10::SmallVector<IValue, 6> arguments;  // a tensor that was not saved is undefined
  Tensors outputs;
  BitMask wanted;  // the operands whose gradients are
  // That of a wanted operand, saved or not. Null outside the autograd engine.
  c10::function_ref<c10::SymIntArrayRef(size_t operand)> shape_of;
  const Tensor* reusable_grad = nullptr;  // the first gradient, if nothing else can see it or its memory
  const Liveness* liveness = nullptr;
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
  size_t reads_all = 0;           // in place of `reads`: so many operands, each of whose gradients reads them all
  size_t reads_last_outputs = 0;  // and so many outputs with them
  BitMask unread;                 // the exceptions to `reads_all`
  std::vector<int> slots_read;    // `reads` as bit masks

  size_t operands() const { return reads_all + reads.size(); }
  void find_slots(const Op& op);
  // The slots that the wanted gradients read.
  BitMask saved_for(const BitMask& wanted) const;
};

}  // namespace gradops::ops::inline core
