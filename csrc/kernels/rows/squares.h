// What to do where a sum of squares has overflowed or underflowed.
#pragma once

#include "math/basic.h"

namespace gradops::kernels::rows {

// Underflow costs a square at most half a subnormal step, and 2^36 such errors do not change a sum over `small`. `up`
// makes the smallest subnormal's square normal, and `down` leaves room for 2^31 squares of the largest float.
template <class V> struct Rescaling {
  typename V::Mask is_needed;
  V scale, inverse_scale;  // of the terms, for a second sum

  GRADOPS_INLINE explicit Rescaling(V sum) {
    constexpr double small = math::by_type<V>(0x1p-90, 0x1p-900), up = math::by_type<V>(0x1p100, 0x1p600),
                     down = math::by_type<V>(0x1p-80, 0x1p-600);
    const auto is_small = small > sum, is_large = sum > V::huge;
    is_needed = is_small | is_large;
    scale = select(is_small, up, select(is_large, down, 1));
    inverse_scale = select(is_small, 1 / up, select(is_large, 1 / down, 1));
  }
};

}  // namespace gradops::kernels::rows
