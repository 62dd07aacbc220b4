#pragma once

#include "ops/matrices/matrix_op.h"

namespace gradops::ops::matrices::solve {

// As in torch, b is a vector if it has one dimension, or the shape of a without its last.
inline int64_t rank_of(const Tensor& b, const Tensor& a) {
  return b.dim() == 1 || b.sym_sizes() == a.sym_sizes().slice(0, a.dim() - 1) ? 1 : 2;
}

inline const char* op_for(const Tensor& a, const Tensor& b) { return rank_of(b, a) == 1 ? "solve_vector" : "solve"; }

}  // namespace gradops::ops::matrices::solve
