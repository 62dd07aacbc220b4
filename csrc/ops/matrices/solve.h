#pragma once

#include "ops/matrices/matrix_op.h"

namespace gradops::ops::matrices::solve {

// The private op for these operands. As in torch, b is a vector if it has one dimension, or the shape of a without its
// last.
inline const char* op_for(const Tensor& a, const Tensor& b) {
  return b.dim() == 1 || b.sym_sizes() == a.sym_sizes().slice(0, a.dim() - 1) ? "solve_vector" : "solve";
}

}  // namespace gradops::ops::matrices::solve
