// Keeps the gradients of a rescued formula's intermediates.
#pragma once

#include "ops/patch/stabilize/formula.h"

namespace gradops::ops::stabilize {

// `result` has chosen between the formula as written, which is its operand of that number, and the stable form. If a
// backward pass asks for the gradient of an intermediate, all of the gradient takes the path as written.
void add_detour(const Tensor& result, size_t written, std::vector<Edge> intermediates);

}  // namespace gradops::ops::stabilize
