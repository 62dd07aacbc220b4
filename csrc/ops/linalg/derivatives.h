// The derivative rules of the primitives. docs/linalg.md has the formulas.
#pragma once

#include "ops/linalg/routine.h"

namespace gradops::ops::matrices {

extern const Derivatives kOfInvert, kOfSolve, kOfCholesky, kOfDeterminant, kOfLogDeterminant, kOfCofactors, kOfTrace,
    kOfCross;

// Whether it is cheap to see that no direction of zeros meets a factor that is not finite.
bool zero_rule_is_idle(const Tensor& direction, const Tensor& factor);

// One matrix of ones, of the same tensor subclass: a DTensor does not mix with plain tensors.
Tensor ones_like_one(const Tensor& matrices);

// For each matrix, as a 1 x 1 one: whether any entry is not zero.
Tensor has_nonzero(const Tensor& matrices);

}  // namespace gradops::ops::matrices
