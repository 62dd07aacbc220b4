// What the ops that build on LU factors share.
#pragma once

#include "ops/matrices/matrix_op.h"

namespace gradops::ops::matrices {

constexpr const char* kSingular = "is singular: its LU factors have a zero at the pivot";

// LU factors from LAPACK or cuSOLVER. A badly scaled matrix is scaled as kernels/matrices/scaling.h describes. The CPU
// factors first, and refactors if the pivots suggest bad scaling. On a GPU that check would synchronise, so there the
// scaling is chosen from the matrix alone, and only the scaled matrix is factored.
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
  // det(a) a^-T, even where det(a) or the inverse alone would overflow or underflow.
  Tensor cofactors() const;

  Tensors stored;  // lu and pivots of the first factorisation, and info if they were computed here

 private:
  LargeLu(const Call& call, const Tensor& a, Tensors given);
  // Considers only the matrices in the mask `suspects`, or all if it is undefined.
  void choose_scaling(const Call& call, const Tensor& a, const Tensor& suspects);
  Tensor scaled(const Tensor& a) const;

  Tensor lu_, pivots_, of_rows_, of_columns_;  // the scaling exponents have the shape [..., n, 1]
};

// x 2^exponent, even where 2^exponent alone would overflow or underflow.
Tensor times_power_of_two(const Tensor& x, const Tensor& exponent);

}  // namespace gradops::ops::matrices
