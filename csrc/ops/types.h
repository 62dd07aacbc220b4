// Type promotion, and what happens to the types that the kernels do not compute in.
#pragma once

#include <optional>

#include "ops/op.h"

namespace gradops::ops {

// The type of an op's outputs. Raises if the op has no meaning for its inputs' types.
at::ScalarType output_type(const Op& op, Arguments arguments);

at::ScalarType promote(Arguments inputs);

std::optional<Type> plan_type(at::ScalarType type);

// If an operand is complex, runs ATen's op of the same name and suffix in this op's place and returns true.
bool run_if_complex(const Op& op, Stack& stack, const char* suffix = "");

}  // namespace gradops::ops
