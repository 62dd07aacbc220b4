// The primitives for matrices over kLargestSize, through ATen's LAPACK and cuSOLVER factorisations.
#pragma once

#include "ops/linalg/routine.h"

namespace gradops::ops::matrices::large {

Tensors factor(const Tensors&);
Tensors invert(const Tensors&);
Tensors solve(const Tensors&);
Tensors solve_backward(const Tensors&);
Tensors cholesky(const Tensors&);
Tensors cofactors(const Tensors&);
Tensors inverse_transpose(const Tensors&);

}  // namespace gradops::ops::matrices::large
