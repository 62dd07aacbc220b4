#pragma once

#include "ops/graph/graph.h"

namespace gradops::ops::graph {

// A graph with the same inputs and the same values, up to the sign of a zero, that is cheaper to run. All its
// operations are kernels. Its derivatives may differ, so only a back end or a compiler gets it.
Graph simplify(const Graph& graph);

}  // namespace gradops::ops::graph
