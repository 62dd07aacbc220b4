// 1 / sqrt(x).
#pragma once

#include "basic.h"

namespace gradops::math {

// In double, thirteen multiplications take less time than a root and a division.
template <class V> constexpr bool kIteratesRoot = !V::is_single && V::R::has_fast_fma;

// For a positive normal double. Halving the bits gives a seed y with |h| < 0.07, for h = 1 - x y^2 (Lomont 2003, "Fast
// inverse square root"). Each step multiplies y by the series of (1 - h)^(-1/2): four terms leave |h| < 1e-6, and two
// more an error of 2^-61.
template <class V> GRADOPS_INLINE V iterated_inverse_root(V x) {
  const V seed = V::from_bits(typename V::Bits(0x5fe6eb50c7b537a9) - (x.bits() >> 1)), far = fma(-x * seed, seed, 1);
  const V close = fma(seed * far, polynomial(far, 1.0 / 2, 3.0 / 8, 5.0 / 16, 35.0 / 128), seed);
  const V near = fma(-x * close, close, 1);
  return fma(close * near, polynomial(near, 1.0 / 2, 3.0 / 8), close);
}

// `root()` gives sqrt(x), also where x has overflowed.
template <class V, class Root> GRADOPS_INLINE V inverse_root(V x, Root root) {
  if constexpr (kIteratesRoot<V>) {
    const V y = iterated_inverse_root(x);
    if (all_positive_normal(x)) [[likely]]
      return y;
    return select(is_positive_normal(x), y, 1 / root());
  } else {
    return 1 / root();
  }
}

template <class V> GRADOPS_INLINE V inverse_root(V x) {
  return inverse_root(x, [=] { return sqrt(x); });
}

}  // namespace gradops::math
