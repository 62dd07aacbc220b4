// One call on a batch of matrices, reduced to pointers and strides.
#pragma once

#include "kernels/types.h"

namespace gradops::kernels::matrices {

constexpr int kLargestSize = 16;
constexpr int kMostMatrices = 8;  // the inputs and the outputs of a call

// A part of a matrix, which a kernel holds row by row.
struct Block {
  int64_t row, column;
  int rows, columns;
  bool transposed = false;  // the block is of the operand's transpose
};

// A vector is a column, and a number is 1 x 1. Strides count elements.
struct MatrixOperand {
  void* data;  // null for an output that nobody wants
  int64_t rows, columns, batch_stride, row_stride, column_stride;

  struct Location {
    int64_t offset, down, across;
  };
  GRADOPS_INLINE Location locate(int64_t matrix, Block block) const {
    const int64_t down = block.transposed ? column_stride : row_stride,
                  across = block.transposed ? row_stride : column_stride;
    return {matrix * batch_stride + block.row * down + block.column * across, down, across};
  }
};

// The outputs follow the inputs. Each has the plan's float type, or is int32.
struct MatrixPlan {
  int algorithm;
  bool is_double;
  int64_t count;
  MatrixOperand operands[kMostMatrices];
  double options[kMostOptions];

  int64_t size() const { return operands[0].rows; }
};

}  // namespace gradops::kernels::matrices
