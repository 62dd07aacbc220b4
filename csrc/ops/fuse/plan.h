// Cuts a tape into runs. A plan depends only on the form of the tape, so each is made once.
#pragma once

#include "ops/fuse/tape.h"

namespace gradops::ops::fuse {

// One graph, which becomes one autograd node. Or one call, which runs as it was written.
struct Run {
  struct Input {
    int source;              // a value, or -1 - k for the k-th number
    bool is_connected;       // a gradient may reach it
    bool is_read;            // by the derivatives
    bool is_saved_in_torch;  // by an op that all results depend on, so that the program may not overwrite it
  };

  std::vector<int> results;
  pointwise::GraphOp::Pointer op;  // null for a call
  // The same with one more output, which is not 0 if an entry is singular or shows a symptom. Null if none can.
  pointwise::GraphOp::Pointer checked;
  std::vector<Input> inputs;
  const char* reason_to_keep = nullptr;
};

struct Plan {
  size_t weight() const;

  std::vector<Run> runs;  // in an order in which they can run
};

// The values must know whether they are wanted.
std::shared_ptr<const Plan> plan_for(const Tape& tape, bool stabilizes);

}  // namespace gradops::ops::fuse
