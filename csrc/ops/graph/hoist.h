// Finds what depends only on a row, a column or a number, and so need not be computed for every element.
#pragma once

#include "ops/graph/graph.h"

namespace gradops::ops::graph {

constexpr uint64_t kAllDims = ~uint64_t{0};

// Nodes that vary along only these dimensions, and that a node which varies along more reads.
struct Invariants {
  uint64_t dims;
  std::vector<int> nodes;
};

// Of a simplified graph. `dims` has, for each input, a bit for each dimension along which it varies, as in a Sum. Each
// group needs only those before it.
std::vector<Invariants> find_invariants(const Graph& graph, c10::ArrayRef<uint64_t> dims);

}  // namespace gradops::ops::graph
