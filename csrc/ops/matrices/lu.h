// What the ops that build on LU factors share.
#pragma once

#include "ops/matrices/matrix_op.h"

namespace gradops::ops::matrices {

constexpr const char* kSingular = "is singular: its LU factors have a zero at the pivot";

// LAPACK's or cuSOLVER's factors of a matrix, or where that is badly scaled, of the matrix that
// kernels/matrices/scaling.h describes. A GPU is asked about that only by an op that waits for it anyway.
class LargeLu {
 public:
  // From the operands `a`, `lu` and `pivots`.
  static LargeLu given(const Call& call) { return {call, call["a"], {call["lu"], call["pivots"], Tensor()}}; }
  static LargeLu computed(const Call& call, const Tensor& a);

  bool is_scaled() const { return of_rows_.defined(); }
  Tensor solve(const Tensor& b, bool transposed = false) const;
  Tensor inverse() const;
  // The determinant's fraction and exponent.
  std::pair<Tensor, Tensor> determinant() const;
  // det(a) a^-T, also where one of the two is out of range.
  Tensor cofactors() const;

  Tensors stored;  // lu and pivots of `a` as it is, and info if they were computed here

 private:
  LargeLu(const Call& call, const Tensor& a, Tensors plain);

  Tensor lu_, pivots_, of_rows_, of_columns_;  // the exponents are columns
};

// x 2^exponent, also where the power is out of range.
Tensor times_power_of_two(const Tensor& x, const Tensor& exponent);

}  // namespace gradops::ops::matrices
