// `_root(Tensor[] inputs, float[] numbers, str graph) -> Tensor[]`.
//
// The first two inputs are the bounds. The graph has x in the place of the first, and does not read the second. Its one
// output is f(x), with the type that the root is to have.
#pragma once

#include "ops/loops/loop_op.h"

namespace gradops::ops::loops {

Tensor find_root(const GraphOp& function, Stack inputs);

}  // namespace gradops::ops::loops
