// Turns a part of a simplified graph into a program.
#pragma once

#include "ops/graph/graph.h"

namespace gradops::ops::graph {

using kernels::pointwise::Program;

// In instructions. It is 1 for a node that is one, and so needs no call.
int cost_of(const Graph& graph, const Node& node);

// All three lists name nodes, and must be within a program's limits. The last step writes the last output, which may
// therefore overwrite an input.
Program lower(const Graph& graph, c10::ArrayRef<int> inputs, c10::ArrayRef<int> operations, c10::ArrayRef<int> outputs);

}  // namespace gradops::ops::graph
