#pragma once

#include "ops/graph/graph.h"

namespace gradops::ops::graph {

// A graph with the same inputs and the same values, up to the sign of a zero, that is cheaper to run. All its
// operations are kernels. Its derivatives may differ, so only a back end or a compiler gets it.
// With `keeps_bits` it only chooses the kernels that an op would run, so a zero keeps its sign too.
Graph simplify(const Graph& graph, bool keeps_bits = false);

}  // namespace gradops::ops::graph
