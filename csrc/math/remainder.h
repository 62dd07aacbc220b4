// Division rounded towards minus infinity, with an exact remainder.
#pragma once

#include "fitted.h"
#include "wide.h"

namespace gradops::math {

// Integer arithmetic modulo a value in [1 / epsilon, 2 / epsilon). Residues are signed, up to about value / 2.
template <class V> struct Modulus {
  V value, inverse;
  GRADOPS_INLINE V residue(V small) const { return fma(-round(small * inverse), value, small); }
  // The quotient is off by at most 5/8 and the low part is under 1/4 of the modulus, so both sums are exact.
  GRADOPS_INLINE V times(V a, V b, V power_of_two) const {
    const Wide<V> product = exact_product(a, b);
    return residue((fma(-round(product.high / value), value, product.high) + product.low) * power_of_two);
  }
};

// A remainder smaller than y, of either sign, for |x| >= |y|. 2^(difference of the exponents) mod y comes from repeated
// squaring. It starts under the modulus, since the difference is under 18 * 2^4 in float and 33 * 2^6 in double.
template <class V> GRADOPS_OUTLINE V long_remainder(V x, V y) {
  constexpr int kSquarings = V::is_single ? 4 : 6;
  const Scaled<V> dividend = split_whole(abs(x)), divisor = split_whole(abs(y));
  const Modulus<V> modulus{divisor.fraction, 1 / divisor.fraction};
  V gap = (dividend.exponent - divisor.exponent) * (1.0 / (1 << kSquarings)), power = power_of_two(floor(gap));
  for (int k = 0; k < kSquarings; ++k) {
    gap = 2 * (gap - floor(gap));
    power = modulus.times(power, power, floor(gap) + 1);
  }
  const V rest = scale_far(modulus.times(power, modulus.residue(dividend.fraction), 1), divisor.exponent);
  return select(is_finite(x) & (abs(y) > 0), flip_sign(rest, x), kNan);
}

// floor(x / y) from the rounded quotient, and the remainder. Both are exact where is_short() holds.
template <class V> struct Division {
  V quotient, rest;

  GRADOPS_INLINE Division(V x, V y)
      : quotient(floor(x / y)), rest(select(abs(y) == kInfinity, x, fma(-quotient, y, x))) {}
  GRADOPS_INLINE typename V::Mask is_short() const { return abs(quotient) < 1 / V::epsilon; }
};

// A rest whose sign is not that of y means that x / y was rounded up to a whole number.
template <class V> GRADOPS_INLINE V floor_quotient(V x, V y) {
  const Division<V> division(x, y);
  return select((flip_sign(division.rest, y) < 0) & division.is_short(), division.quotient - 1, division.quotient);
}

template <class V> GRADOPS_INLINE V floor_remainder(V x, V y) {
  const Division<V> division(x, y);
  V rest = division.rest;
  if (!all(division.is_short())) [[unlikely]]
    rest = select(division.is_short(), rest, long_remainder(x, y));
  return copysign(select(flip_sign(rest, y) < 0, rest + y, rest), y);
}

}  // namespace gradops::math
