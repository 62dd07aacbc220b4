// What the ops that build on LU factors share.
#pragma once

#include "ops/matrices/matrix_op.h"

namespace gradops::ops::matrices {

constexpr const char* kSingular = "is singular: its LU factors have a zero at the pivot";

// LAPACK's or cuSOLVER's factors of a matrix, or where that is badly scaled, of the matrix that
// kernels/matrices/scaling.h describes. On the CPU the plain factors show whether it may be. A GPU is not waited for,
// so there the scaling follows from the matrix alone, and only the scaled matrix is factored.
class LargeLu {
 public:
  // From the operands `a`, `lu` and `pivots`.
  static LargeLu given(const Call& call) { return {call, call["a"], {call["lu"], call["pivots"]}}; }
  static LargeLu computed(const Call& call, const Tensor& a) { return {call, a, {}}; }

  bool is_scaled() const { return of_rows_.defined(); }
  Tensor solve(const Tensor& b, bool transposed = false) const;
  Tensor inverse() const;
  // The determinant's fraction and exponent.
  std::pair<Tensor, Tensor> determinant() const;
  // det(a) a^-T, also where one of the two is out of range.
  Tensor cofactors() const;

  Tensors stored;  // the first lu and pivots, and info if they were computed here

 private:
  LargeLu(const Call& call, const Tensor& a, Tensors given);
  // Among the suspects, or else among all matrices.
  void choose_scaling(const Call& call, const Tensor& a, const Tensor& suspects);
  Tensor scaled(const Tensor& a) const;

  Tensor lu_, pivots_, of_rows_, of_columns_;  // the exponents are columns
};

// x 2^exponent, also where the power is out of range.
Tensor times_power_of_two(const Tensor& x, const Tensor& exponent);

}  // namespace gradops::ops::matrices
