// Splits the step of a loop, so that only what one step needs of another has to take them in turn.
#pragma once

#include "ops/graph/graph.h"

namespace gradops::ops::graph {

// A graph that reads and writes numbered values. The inputs of the whole step are the first values.
struct Stage {
  Graph graph;  // its first input is a tensor that it does not read, and that is no value
  std::vector<int> inputs, outputs;
};

struct Stages {
  // What reads no state, what the next states need of the rest, and what is left.
  Stage before, within, after;
  std::vector<int> results;  // the value of each output of the step. That of a next state is its own
  int value_count;
};

// The first `states` inputs of the step are the states, and as many outputs their next values. With `is_whole`, all
// operations are within.
Stages stage(const Graph& step, size_t states, bool is_whole);

}  // namespace gradops::ops::graph
