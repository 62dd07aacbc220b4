// Whether elements share memory. Both answers err on the side of yes.
#pragma once

#include <ATen/core/Tensor.h>

namespace gradops::ops::pointwise {

bool may_overlap_itself(const at::Tensor& x);

// Whether writing an element of x may change one of y at another position. For tensors that have memory.
bool may_overlap_in_part(const at::Tensor& x, const at::Tensor& y);

}  // namespace gradops::ops::pointwise
