// What the ops that build on LU factors share.
#pragma once

#include "ops/matrices/matrix_op.h"

namespace gradops::ops::matrices {

constexpr const char* kSingular = "is singular: its LU factors have a zero at the pivot";

// a -> lu, pivots, info, through ATen
Tensors factor_large(const Call& call);

}  // namespace gradops::ops::matrices
