#pragma once

#include <torch/library.h>

namespace gradops::ops {

// `<op>_` overwrites its first operand or raises. `_<op>_if_safe` returns a new tensor instead of raising, and also
// where the gradient would need a copy of that operand. The out-of-place ops must be defined first.
void define_in_place_ops(torch::Library& library);

}  // namespace gradops::ops
