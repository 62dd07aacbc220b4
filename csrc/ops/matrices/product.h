// Matrix products for derivatives. Under the zero rule, an all-zero `direction` matrix gives a zero product.
#pragma once

#include "ops/matrices/zero_rule.h"

namespace gradops::ops::matrices {

inline Tensor times_direction(const Tensor& factor, const Tensor& direction) {
  return call("matmul", {factor, direction, 2})[0];
}
inline Tensor direction_times(const Tensor& direction, const Tensor& factor) {
  return call("matmul", {direction, factor, 1})[0];
}
// left^T direction right
inline Tensor into_basis(const Tensor& left, const Tensor& direction, const Tensor& right) {
  return direction_times(times_direction(left.mT(), direction), right);
}
inline Tensor from_basis(const Tensor& left, const Tensor& direction, const Tensor& right) {
  return into_basis(left.mT(), direction, right.mT());
}

}  // namespace gradops::ops::matrices
