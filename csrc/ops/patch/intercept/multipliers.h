// What can multiply matrices on the CPU in place of torch's BLAS, and where it is faster.
#pragma once

#include "ops/core/op.h"

namespace gradops::ops::patch {

// Ordinary CPU tensors of one float type, whose shapes fit. They have two dimensions, or three and no addend.
struct Factors {
  const Tensor &a, &b;
  const Tensor* addend;  // null, or it broadcasts to the result
};

// It writes to a contiguous tensor.
using Multiplier = void (*)(const Factors&, const Tensor& result);

// Null if torch is as fast. The same shapes always get the same one, and so the same bits.
Multiplier multiplier_for(const Factors& factors);

}  // namespace gradops::ops::patch
