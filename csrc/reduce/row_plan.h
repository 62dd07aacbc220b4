// One reduction, as rows of equal length. A row's position has two indices, which is enough for any one dimension.
#pragma once

#include "plan.h"

namespace gradops::reduce {

// Only one element of a unit vector is over this, whatever the rounding. Under it, 1 - y^2 loses at most a bit.
constexpr double kDominant = 0.75;

// clang-format off
#define GRADOPS_FOR_EACH_REDUCTION(X) \
  X(Norm) X(NormBackward) X(Normalize) X(NormalizeBackward) X(Logsumexp) X(LogsumexpBackward) X(Softmax) \
  X(Angle) X(AngleBackward) X(AngleSlope)
// clang-format on

#define GRADOPS_ENUMERATOR(name) k##name,
enum class Algorithm { GRADOPS_FOR_EACH_REDUCTION(GRADOPS_ENUMERATOR) };
#undef GRADOPS_ENUMERATOR

// An algorithm has up to this many folds, and each gives up to this many values.
constexpr int kMostFolds = 5, kMostValues = 3;

// Strides count elements. `step` leads along a row, and is 0 in an operand that has one number a row.
struct Operand {
  char* data;
  int64_t outer_stride, inner_stride, step;
};

// The places of the operands in a plan. Those that an algorithm does not use are null.
enum Place { kFirstRow, kSecondRow, kNumber, kFirstOutput, kSecondOutput, kPlaces };

// Every operand has the same float type.
struct Plan {
  Algorithm algorithm;
  Type type;
  int64_t outer, inner, length;
  Operand operands[kPlaces];

  GRADOPS_INLINE int64_t rows() const { return outer * inner; }
  GRADOPS_INLINE int64_t offset(int place, int64_t row) const {
    const Operand& operand = operands[place];
    if (outer == 1) return row * operand.inner_stride;
    return row / inner * operand.outer_stride + row % inner * operand.inner_stride;
  }
};

}  // namespace gradops::reduce
