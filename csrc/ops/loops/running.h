// Runs a loop on tensors.
#pragma once

#include "ops/loops/loop_op.h"

namespace gradops::ops::loops {

// A tensor with an entry for each lane, or one that broadcasts to that. Or a number.
struct Series {
  IValue entries;
  int64_t dims_after_time = -1;  // if it also has a dimension for the time
};

struct Loop {
  const LoopOp& op;
  const Call& call;
  bool finds_root = false, is_reversed = false;
  c10::DimVector lanes;  // their shape
  int64_t length = 1;
  std::vector<Series> inputs;

  struct Output {
    Series series;
    int index;  // of a state if it is less than their count, and else of an output of the step
  };
  std::vector<Output> lasts, stacks, sums;  // as in a LoopPlan
};

void run(const Loop& loop);

}  // namespace gradops::ops::loops
