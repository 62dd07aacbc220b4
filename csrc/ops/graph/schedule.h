// Splits a graph into the launches that run it.
#pragma once

#include "ops/graph/hoist.h"
#include "ops/graph/lower.h"

namespace gradops::ops::graph {

// One pass over memory. It reads and writes values, which are numbered: the graph's inputs, its outputs, and then the
// intermediates that one launch leaves for another.
struct Launch {
  struct Input {
    int value;  // -1 for a constant
    double constant;
  };
  std::vector<Input> inputs;
  std::vector<int> outputs;
  std::unique_ptr<const Program> program;  // or else the rule's own kernel runs
  const Rule* rule;
  GradMask grad_mask;
  std::array<double, rules::kMostParameters> parameters;
  uint64_t dims = kAllDims;  // along the others, it has the size 1
};

struct Schedule {
  // The outputs of one launch that are summed, are summed alike. The last output that is not is written last of all.
  std::vector<Launch> launches;
  std::vector<int> last_reader;  // of each value, among the launches
};

// `dims` is as for find_invariants, or empty to hoist nothing.
Schedule schedule(const Graph& graph, c10::ArrayRef<uint64_t> dims);

// The launches for a graph with no sums, if each has to be a program. Even a rule that stands alone is then a step.
std::vector<Launch> as_programs(const Graph& graph);

}  // namespace gradops::ops::graph
