// Powers of |x| in thirds.
#pragma once

#include "fitted.h"

namespace gradops::math {

// (1 - h)^(-thirds / 3) - 1, by the binomial series. The seed leaves |h| under 2^-8 in float and 2^-17 in double.
template <class V> GRADOPS_INLINE V cube_root_correction(V h, double thirds) {
  const double p = thirds / 3;
  if constexpr (V::is_for_halves) return h * p;
  return h * polynomial(h, p, p * (p + 1) / 2, p * (p + 1) * (p + 2) / 6);
}

// |x|^(kThirds / 3) for kThirds = 1 or -1. For -2 or -4, a third of that: the magnitude of cbrt's or rcbrt's slope.
// Each is corrected straight from one seed, since powers of a rounded root would multiply its error.
template <int kThirds, class V> GRADOPS_INLINE V cube_root_power(V x) {
  const V size = abs(x);
  const auto [fraction, exponent] = split(size);
  const V k = fma(exponent, 1.0 / 3, kRoundingShift<V>) - kRoundingShift<V>, j = fma(k, -3, exponent);
  const V a = fraction * power_of_two(j);  // |x| = a 8^k, and j is -1, 0 or 1
  const V step = polynomial(j, 1, (1 / kCbrt2 - kCbrt2) / 2, (1 / kCbrt2 + kCbrt2) / 2 - 1);  // 2^(-j / 3)
  // The seed is near a^(-1/3), and has so few bits that its square is exact.
  constexpr auto upper_half = ~typename V::Word{0} << (V::fraction_bits / 2 + 1);
  const V seed = V::from_bits((fitted::inverse_cbrt_seed(fraction - 1) * step).bits() & upper_half);
  const V square = seed * seed, root = a * square, h = fma(-root, seed, 1);
  V y;
  if constexpr (kThirds == 1) {
    y = fma(root, cube_root_correction(h, 2), root);
  } else if constexpr (kThirds == -2) {
    y = fma(square, cube_root_correction(h, 2), square) * (1.0 / 3);
  } else {
    y = fma(seed, cube_root_correction(h, 1), seed);
    if constexpr (kThirds == -4) y = y / (3 * a);
  }
  return select((size > 0) & (size <= V::huge), scale(y, kThirds * k), kThirds > 0 ? size : 1 / size);
}

}  // namespace gradops::math
