#include "ops/graph/hoist.h"

#include <map>
#include <set>

#include "ops/graph/lower.h"

namespace gradops::ops::graph {

std::vector<Invariants> find_invariants(const Graph& graph, c10::ArrayRef<uint64_t> dims_of_inputs) {
  std::vector<uint64_t> dims = dims_of_inputs.vec();
  dims.resize(graph.nodes.size());
  std::vector<bool> is_costly(graph.nodes.size());  // one instruction costs no more than reading its stored result
  std::map<uint64_t, std::set<int>> groups;         // a subset of the dimensions is a smaller number
  const auto note_read = [&](int node, uint64_t dims_of_reader) {
    if (is_costly[node] && dims[node] != dims_of_reader) groups[dims[node]].insert(node);
  };
  for (size_t n = graph.input_count(); n < graph.nodes.size(); ++n) {
    const Node& node = graph.nodes[n];
    is_costly[n] = cost_of(graph, node) > 1;
    for (const int x : node.arguments) dims[n] |= dims[x], is_costly[n] = is_costly[n] || !graph.nodes[x].is_leaf();
    for (const int x : node.arguments) note_read(x, dims[n]);
  }
  for (const Output& output : graph.outputs) note_read(output.node, kAllDims);
  std::vector<Invariants> found;
  for (const auto& [mask, nodes] : groups) found.push_back({mask, {nodes.begin(), nodes.end()}});
  return found;
}

}  // namespace gradops::ops::graph
