// Keeps the gradients of a rescued formula's intermediates.
#pragma once

#include "ops/patch/stabilize/formula.h"

namespace gradops::ops::stabilize {

// `result` has chosen between the formula as written, which is its operand of that number, and the stable form. If a
// backward pass asks for the gradient of an intermediate, all of the gradient takes the path as written.
// So it does if a custom Function has got one of the `trusted` tensors within the formula. Its kernel may have written
// there, as some losses do to their logits.
void add_detour(const Tensor& result, size_t written, std::vector<Edge> intermediates, std::vector<Edge> trusted);

}  // namespace gradops::ops::stabilize
