// A write that no version counts may change an input between the first and the last call of a formula. On a GPU only a
// kernel can tell. torch takes the slope of exp or sigmoid from the saved result, and so the input can be found from
// it.
#pragma once

#include "ops/patch/stabilize/formula.h"

namespace gradops::ops::stabilize {

// Whether the stable form can have the input as the formula got it, wherever torch's own gradient would.
bool can_recover(const Formula& formula, const Operand& input);

// Then this is a copy of it, with its history. Undefined if no such write could matter.
Tensor recover(const Formula& formula, const Operand& input);

}  // namespace gradops::ops::stabilize
