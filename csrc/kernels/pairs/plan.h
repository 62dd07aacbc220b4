// One call on all pairs of two batches of points. A task handles one row, and one column in each of its lanes.
#pragma once

#include "kernels/types.h"

namespace gradops::kernels::pairs {

// The widest group of columns that a back end takes at once. A padded operand can be read and written to its end.
constexpr int64_t kPadding = 32;

// A batch of matrices. Strides count elements.
struct PairOperand {
  void* data;
  int64_t batch_stride, row_stride, column_stride;
};

struct PairPlan {
  enum Algorithm { kDistances, kWeights, kPulls, kProducts, kCopy, kFiniteCopy, kJoin } algorithm;
  bool is_double;
  int64_t batch, rows, columns;
  int64_t depth;          // the coordinates of a point
  int64_t others;         // kPulls: the number of points summed over. kJoin: the number of partial sums
  int64_t steps_of_task;  // the approximate cost of one task
  PairOperand operands[6];
};

}  // namespace gradops::kernels::pairs
