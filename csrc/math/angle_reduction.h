// Reduces an angle by quarter turns, with full relative accuracy over the whole finite range.
#pragma once

#include "fitted.h"
#include "wide.h"

namespace gradops::math {

// An angle of quadrant * pi / 2 + rest, with |rest| <= pi / 4 or slightly more.
template <class V> struct ReducedAngle {
  typename V::Bits quadrant;  // only the two low bits count
  Wide<V> rest;

  GRADOPS_INLINE typename V::Mask is_odd() const { return sign_bit(V::from_bits(quadrant << (V::width - 1))); }
};

// Up to here the rounded 2 / pi widens the rest by under 1%, which the fitted polynomials allow for.
template <class V> constexpr double kLargeAngle = V::is_single ? 0x1p17 : 0x1p44;

// Digit kFirst + index of 2 / pi, where `has` holds the bits of the index. A tree of selects beats a gather.
template <class V, int kFirst, int kBit> GRADOPS_INLINE V digit_of_two_over_pi(const typename V::Mask* has) {
  if constexpr (kBit < 0) {
    return two_over_pi_digit<V>(kFirst);
  } else if constexpr (kFirst + (1 << kBit) >= kTwoOverPiDigits<V>) {
    return digit_of_two_over_pi<V, kFirst, kBit - 1>(has);
  } else {
    return select(has[kBit], digit_of_two_over_pi<V, kFirst + (1 << kBit), kBit - 1>(has),
                  digit_of_two_over_pi<V, kFirst, kBit - 1>(has));
  }
}

// Payne and Hanek (1983), as a long multiplication in base 1 / epsilon, where each step is exact. The leading digits
// of 2 / pi give only whole turns. The next five give the rest to epsilon^3, and no float is nearer than 2^-30 to a
// quarter turn, nor any double than 2^-62.
template <class V> GRADOPS_OUTLINE ReducedAngle<V> reduce_large_angle(V angle) {
  constexpr int kBits = V::is_single ? 3 : 5;  // of the index of the first digit that counts
  const Scaled<V> parts = split_whole(max(V(kLargeAngle<V>), angle));
  const V whole = parts.fraction;
  V shift = parts.exponent + (V::fraction_bits - 2);
  typename V::Mask has[kBits];
  GRADOPS_ALWAYS_UNROLL
  for (int bit = kBits - 1; bit >= 0; --bit) {
    has[bit] = shift >= V::fraction_bits << bit;
    shift = shift - select(has[bit], V::fraction_bits << bit, 0);
  }
  const V digits[] = {digit_of_two_over_pi<V, 0, kBits - 1>(has), digit_of_two_over_pi<V, 1, kBits - 1>(has),
                      digit_of_two_over_pi<V, 2, kBits - 1>(has), digit_of_two_over_pi<V, 3, kBits - 1>(has),
                      digit_of_two_over_pi<V, 4, kBits - 1>(has)};
  // Each term is the fraction of one product, and the whole part that the next one carries.
  V terms[4], unit = power_of_two(shift, 2), carry = round(whole * digits[0]);
  GRADOPS_ALWAYS_UNROLL
  for (int k = 0; k < 4; ++k) {
    const V fraction = fma(whole, digits[k], -carry);
    carry = k < 3 ? round(whole * digits[k + 1]) : whole * digits[k + 1];
    terms[k] = fma(carry, V::epsilon, fraction) * unit;
    unit = unit * V::epsilon;
  }
  const V first = fma(round(0.25 * terms[0]), -4, terms[0]), quadrant = round(first + terms[1]);
  const Wide<V> head = exact_ordered_sum(first - quadrant, terms[1]), sum = exact_ordered_sum(head.high, terms[2]);
  const Wide<V> turns{select(is_finite(angle), sum.high, kNan), sum.low + (head.low + terms[3])};
  const Wide<V> rest = exact_ordered_sum(turns.high, turns.low) * wide_constant<V>(kPi / 2, kPiRest / 2);
  return {(quadrant + kRoundingShift<V>).bits(), exact_ordered_sum(rest.high, rest.low)};
}

// For an angle >= 0. Subtracts pi / 2 in three parts (Cody and Waite 1980); the first step is exact.
// Without kWide, the low part of the result is meaningless.
template <bool kWide, class V> GRADOPS_INLINE ReducedAngle<V> reduce_angle(V angle) {
  const V shifted = fma(angle, 2 / kPi, kRoundingShift<V>), n = shifted - kRoundingShift<V>;
  const V head = fma(n, -kHalfPi1<V>, angle);
  ReducedAngle<V> reduced{shifted.bits(), {fma(n, -kHalfPi3<V>, fma(n, -kHalfPi2<V>, head)), 0}};
  if constexpr (kWide) {
    const Wide<V> second = exact_product(n, V(-kHalfPi2<V>)), sum = exact_ordered_sum(head, second.high);
    reduced.rest = exact_ordered_sum(sum.high, fma(n, -kHalfPi3<V>, sum.low + second.low));
  }
  const auto large = angle > kLargeAngle<V>;
  if (any(large)) [[unlikely]] {
    const ReducedAngle<V> far = reduce_large_angle(angle);
    reduced = {select(large, V::from_bits(far.quadrant), shifted).bits(),
               {select(large, far.rest.high, reduced.rest.high), select(large, far.rest.low, reduced.rest.low)}};
  }
  return reduced;
}

// The angle pi x, for x >= 0. Removing whole turns from x is exact.
template <class V> GRADOPS_INLINE ReducedAngle<V> reduce_half_turns(V x) {
  const V within_turn = x - 2 * round(0.5 * x), shifted = fma(within_turn, 2, kRoundingShift<V>);
  return {shifted.bits(), {kPi * fma(shifted - kRoundingShift<V>, -0.5, within_turn), 0}};
}

}  // namespace gradops::math
