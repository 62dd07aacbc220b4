// One call on a batch of matrices, reduced to pointers and strides.
#pragma once

#include <bit>

#include "kernels/types.h"

namespace gradops::kernels::matrices {

constexpr int kLargestSize = 16;
constexpr int kLargestSingle = 48;  // on the CPU, for an algorithm of RunsSingly
constexpr int kMostMatrices = 8;    // the inputs and the outputs of a call

// A rectangular part of an operand. A kernel holds it in row-major order.
struct Block {
  int64_t row, column;
  int rows, columns;
  bool transposed = false;  // the block is of the operand's transpose
};

// A vector is a column, and a number is 1 x 1. Strides count elements.
struct MatrixOperand {
  void* data;  // null for an output that nobody wants
  int64_t rows, columns, batch_stride, row_stride, column_stride, element_size;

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
  int by_columns;  // the algorithm's kByColumns, or 0
  int input_count;
  int64_t side;    // the rows of the first operand, or for an algorithm of AnyShape the largest size of any
  bool is_oblong;  // for AnyShape: the operands' sizes are not all equal
  bool runs_singly;

  GRADOPS_INLINE int64_t size() const { return side; }
  int64_t width() const { return by_columns ? operands[std::countr_zero<unsigned>(by_columns)].columns : 1; }

  // A plan that splits one matrix's columns into a batch of `lanes`. Lane l gets the columns first + l + k lanes.
  MatrixPlan part(int64_t matrix, int64_t first, int64_t lanes, int64_t columns_each) const {
    MatrixPlan part = *this;
    part.count = lanes;
    for (int k = 0; k < kMostMatrices; ++k) {
      MatrixOperand& x = part.operands[k];
      const bool is_cut = by_columns >> k & 1;
      if (!x.data) continue;
      x.data = static_cast<char*>(x.data) + x.locate(matrix, {0, is_cut ? first : 0}).offset * x.element_size;
      x.batch_stride = is_cut ? x.column_stride : 0;
      if (is_cut) x.columns = columns_each, x.column_stride *= lanes;
      if (!is_cut && k >= input_count && first > 0) x.data = nullptr;
    }
    return part;
  }
};

}  // namespace gradops::kernels::matrices
