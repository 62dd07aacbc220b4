// One call of a row op, as rows of equal length. Rows are indexed by (outer, inner), which is enough to work along any
// single dimension.
#pragma once

#include "kernels/types.h"

namespace gradops::kernels::rows {

// The indices ("places") of RowPlan::operands: the input rows, then the inputs with one number per row, then the
// outputs of both kinds.
constexpr int kMostRows = 3, kMostNumbers = 3, kMostResults = 2;
constexpr int kFirstRow = 0, kFirstNumber = kFirstRow + kMostRows, kFirstOutput = kFirstNumber + kMostNumbers,
              kPlaces = kFirstOutput + kMostResults;

// Strides count elements. `step` is the stride along a row, and is 0 in an operand with one number per row.
struct RowOperand {
  char* data;  // null in a place that the call does not use
  Type type;   // that of the plan, but a number may be a double, and an input number an integer
  int64_t outer_stride, inner_stride, step;
};

struct RowPlan {
  int algorithm;
  Type type;
  int64_t outer, inner, length;
  RowOperand operands[kPlaces];
  double options[kMostOptions];
  bool scans;
  int row_places;  // a bit for each place that has rows

  GRADOPS_INLINE int64_t rows() const { return outer * inner; }
  int64_t offset(int place, int64_t row) const {
    const RowOperand& operand = operands[place];
    if (outer == 1) return row * operand.inner_stride;
    return row / inner * operand.outer_stride + row % inner * operand.inner_stride;
  }
};

}  // namespace gradops::kernels::rows
