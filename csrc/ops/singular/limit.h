// The limit of a gradient at the entries where a live 0 met an infinite slope.
#pragma once

#include "ops/singular/watch.h"

namespace gradops::ops::singular {

// The values, with the derivatives of x.
Tensor with_values(const Tensor& x, const Tensor& values);

// Replaces those entries of a source's results whose limits it can find.
void take_limits(const Visit& source, const Tensors& witnesses, Tensors& results);

}  // namespace gradops::ops::singular
