#pragma once

#include <torch/library.h>

#include "ops/pointwise/rule_op.h"

namespace gradops::ops::pointwise {

// `<op>_` overwrites its first operand or raises. `_<op>_if_safe` returns a new tensor instead of raising, and also
// where the gradient would need a copy of that operand.
void define_in_place(torch::Library& library, const RuleOp& op);

}  // namespace gradops::ops::pointwise
