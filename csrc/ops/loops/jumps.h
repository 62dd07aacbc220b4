// Where f jumps across 0, its root does not follow f. It follows the place of the jump.
#pragma once

#include "ops/graph/symbol.h"

namespace gradops::ops::loops {

// What is 0 along the roots: f, or at a jump the difference of what f compares there. The first input is the root.
graph::Symbol equation_of_root(const graph::Graph& f, const graph::Symbols& inputs);

}  // namespace gradops::ops::loops
