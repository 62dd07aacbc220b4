// Public ops that only rearrange the arguments or the results of a rule's ops.
#pragma once

#include <torch/library.h>

#include "ops/pointwise/rule_op.h"

namespace gradops::ops::pointwise {

// Runs a backward op, and gives each gradient its operand's shape, device and float type.
Tensors operand_gradients(const RuleOp& backward, const Stack& arguments);

// The rule that clips to the bounds that are not None, and its operands.
std::pair<const Rule*, Stack> clip_between_tensors(const char* title, const IValue& x, const IValue& low,
                                                   const IValue& high);

// The ops whose schemas do not follow from a rule.
void define_spellings(torch::Library& library);
void define_complex(torch::Library& library);

}  // namespace gradops::ops::pointwise
