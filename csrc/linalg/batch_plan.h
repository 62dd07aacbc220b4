// One call on a batch of matrices, reduced to pointers and strides.
#pragma once

#include <cstdint>

#include "math/config.h"

namespace gradops::linalg {

constexpr int kLargestSize = 16;

#define GRADOPS_FOR_EACH_ALGORITHM(X) \
  X(Factor)                           \
  X(Invert)                           \
  X(InvertBackward)                   \
  X(Solve)                            \
  X(SolveBackward)                    \
  X(Cholesky)                         \
  X(CholeskyBackward)                 \
  X(Determinant) X(LogDeterminant) X(Cofactors) X(InverseTranspose) X(Trace) X(Cross) X(CrossBackward)

#define GRADOPS_ENUMERATOR(name) k##name,
enum class Algorithm { GRADOPS_FOR_EACH_ALGORITHM(GRADOPS_ENUMERATOR) };
#undef GRADOPS_ENUMERATOR

// A part of a matrix, which a kernel holds row by row.
struct Block {
  int64_t row, column;
  int rows, columns;
  bool transposed = false;  // the block is of the operand's transpose
};

// Strides count elements.
struct Operand {
  void* data;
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

// Every operand has the same type. The outputs follow the inputs.
struct Plan {
  Algorithm algorithm;
  bool is_double;
  int64_t count;
  Operand operands[6];

  int64_t size() const { return operands[0].rows; }
};

}  // namespace gradops::linalg
