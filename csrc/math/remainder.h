// Division rounded towards minus infinity, with an exact remainder.
#pragma once

#include "math/basic.h"

namespace gradops::math {

template <class V> struct Division {
  V quotient, remainder;
};

// A remainder smaller than y, of either sign, by long division. Each step's quotient has so few bits that the fma is
// exact, and removes all but 3 of a significand's bits from the gap between the exponents.
template <class V> GRADOPS_OUTLINE V long_remainder(V x, V y) {
  const V size = abs(y), y_exponent = split(size).exponent;
  V rest = select(is_finite(x) & (size > 0), x, kNan);
  for (auto open = abs(rest) >= size; any(open); open = abs(rest) >= size) {
    const V gap = split(abs(rest)).exponent - y_exponent - (V::fraction_bits - 2);
    const V divisor = scale_far(size, max(V(0), gap));
    rest = select(open, fma(-round(rest / divisor), divisor, rest), rest);
  }
  return rest;
}

// The remainder takes the sign of y.
template <class V> GRADOPS_INLINE Division<V> floor_divide(V x, V y) {
  const V quotient = floor(x / y);
  V rest = fma(-quotient, y, x);
  const auto short_quotient = (abs(quotient) < 1 / V::epsilon) & is_finite(y);
  if (!all(short_quotient)) [[unlikely]]
    rest = select(short_quotient, rest, long_remainder(x, y));
  const auto overshot = flip_sign(rest, y) < 0;  // x / y was rounded up to a whole number
  return {select(overshot & (short_quotient | (quotient == 0)), quotient - 1, quotient),
          copysign(select(overshot, rest + y, rest), y)};
}

}  // namespace gradops::math
