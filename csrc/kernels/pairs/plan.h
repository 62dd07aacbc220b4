// One call on all pairs of two batches of points. A task has a row, and a column for each of its lanes.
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
  int64_t others;         // for kPulls: the points that pull on each. For kJoin: the rows of that plan
  int64_t steps_of_task;  // about how long one takes
  PairOperand operands[6];
};

}  // namespace gradops::kernels::pairs
