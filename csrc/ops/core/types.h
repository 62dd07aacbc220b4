// Type promotion, autocast, and the complex types, which the kernels do not compute in.
#pragma once

#include "kernels/types.h"
#include "ops/core/op.h"

namespace gradops::ops::inline core {

// The kernels' name for a type, if they know it.
std::optional<kernels::Type> kernel_type(at::ScalarType type);

// Of a float type: the spacing of its numbers at 1, and its least normal number.
inline double epsilon_of(at::ScalarType type) {
  return type == at::kDouble ? 0x1p-52 : type == at::kFloat ? 0x1p-23 : type == at::kHalf ? 0x1p-10 : 0x1p-7;
}
inline double tiny_of(at::ScalarType type) {
  return type == at::kDouble ? 0x1p-1022 : type == at::kHalf ? 0x1p-14 : 0x1p-126;
}

// Of tensors and Python numbers, as torch promotes them.
at::ScalarType promote(Arguments operands);

// Raises if the op has no meaning for its operands' types.
at::ScalarType output_type(const Op& op, Arguments arguments);

// The dispatcher's kernel for an op that has an autocast policy.
void autocast(const Op& op, c10::DispatchKeySet keys, Stack& stack);

// If an operand is complex, runs the op `for_complex` + `suffix` in this op's place and returns true.
bool run_if_complex(const Op& op, Stack& stack, const char* suffix = "");

// The Python number that torch has wrapped in a tensor.
c10::Scalar unwrap_number(const Tensor& wrapped);

}  // namespace gradops::ops::inline core
