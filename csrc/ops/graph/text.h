// A graph as the text that an op takes, and that a stored program may therefore hold. docs/architecture.md describes
// it.
//   v1 ttn; tanh 0 $1; tanh 1 $0 $1; mul 0 $2 $4; return $3 $5:sum=1:drop=1
#pragma once

#include "ops/graph/graph.h"

namespace gradops::ops::graph {

std::string write(const Graph& graph);
// Raises a ValueError for a bad text.
Graph read(std::string_view text);

}  // namespace gradops::ops::graph
