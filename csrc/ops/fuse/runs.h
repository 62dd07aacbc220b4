// Turns some calls of a tape into a graph.
#pragma once

#include "ops/fuse/formulas.h"
#include "ops/fuse/plan.h"
#include "ops/graph/symbol.h"

namespace gradops::ops::fuse {

// `members` are the values that it computes, in their order, and `inputs` the other values that those read.
Run run_of(const Tape& tape, const Formulas& formulas, c10::ArrayRef<int> members, std::vector<int> results,
           std::vector<Run::Input> inputs);

// The symbol of each value of a tape that never runs, with the stable forms that hold everywhere. The Builder's inputs
// are those of the tape, and then its numbers.
graph::Symbols symbols_of_values(const Tape& tape);

}  // namespace gradops::ops::fuse
