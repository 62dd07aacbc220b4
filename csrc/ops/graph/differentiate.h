// The derivative of a graph is a graph, so these two passes serve every order.
#pragma once

#include "ops/graph/graph.h"

namespace gradops::ops::graph {

// Whether a node passes a derivative to its k-th argument, even one that is always zero.
bool depends_on(const Node& node, size_t k);

// For each node: whether a derivative passes through it or may read it. The others only make the value.
std::vector<bool> nodes_of_derivatives(const Graph& graph);

// The gradient of the input of that number, and how it is summed to that input's shape.
struct Wanted {
  int input;
  Sum sum;
};

struct Derived {
  Graph graph;
  // What each of its inputs is. The directions are counted first, and then the inputs of the original graph. It always
  // takes the first direction, so that the caller can give it the whole shape through that.
  std::vector<int> sources;
  // In reverse mode, the input whose gradient each output is. An input on which nothing depends gets none.
  std::vector<int> inputs;
};

// The directions are the gradients of the outputs `given`. `type` is that of the results, if they need one.
Derived reverse_mode(const Graph& graph, c10::ArrayRef<int> given, c10::ArrayRef<Wanted> wanted,
                     std::optional<c10::ScalarType> type);
// The directions are the tangents of the inputs `given`. Only the outputs that are floats have tangents.
Derived forward_mode(const Graph& graph, c10::ArrayRef<int> given, std::optional<c10::ScalarType> type);

}  // namespace gradops::ops::graph
