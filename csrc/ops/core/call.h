// One call of an op, whose operands have passed the checks that every op makes.
#pragma once

#include <c10/util/FunctionRef.h>

#include "ops/core/op.h"

namespace gradops::ops::inline core {

// Whether the storage of x was neither freed nor shrunk.
bool has_memory(const Tensor& x);
// Raises if a tensor reaches beyond its storage. FSDP frees that of a parameter, and keeps its shape.
void check_storage(const Op& op, const char* name, const Tensor& x);

struct Call {
  Call(const Op& op, Arguments arguments);

  Arguments operands() const { return arguments.slice(0, op.operands.size()); }
  Arguments options() const { return arguments.slice(op.operands.size()); }
  const Tensor& operand(size_t k) const { return arguments[k].toTensor(); }
  const Tensor& operator[](std::string_view name) const { return operand(op.slot_named(name)); }
  const IValue& option(std::string_view name) const;

  // Raises "<operand k> must be <what>" unless the condition holds.
  void require(bool holds, size_t k, const char* what) const;
  // `broadcast_shape` gives the sizes of those dimensions of an operand that broadcast.
  c10::SymDimVector broadcast(c10::function_ref<c10::SymDimVector(size_t operand)> broadcast_shape) const;

  const Op& op;
  Arguments arguments;
  c10::Device device;   // as in torch, a 0-d CPU tensor may join those of any device
  at::ScalarType type;  // of the outputs
};

}  // namespace gradops::ops::inline core
