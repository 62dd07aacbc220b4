// Reduces an angle by quarter turns, with full relative accuracy over the whole finite range.
#pragma once

#include <string.h>

#include "math/fitted.h"
#include "math/wide.h"

namespace gradops::math {

// An angle of quadrant * pi / 2 + rest, with |rest| <= pi / 4 or slightly more.
template <class V> struct ReducedAngle {
  typename V::Bits quadrant;  // only the two low bits count
  Wide<V> rest;

  GRADOPS_INLINE typename V::Mask is_odd() const { return sign_bit(V::from_bits(quadrant << (V::width - 1))); }
};

// Payne and Hanek (1983): of the bits of 2 / pi, only a window of 192 reaches the two lowest whole bits and the
// fraction of the product. No double is nearer than 2^-62 to a quarter turn, which leaves 64 good bits.
template <class V> GRADOPS_OUTLINE ReducedAngle<V> reduce_large_angle(V angle) {
  using T = typename V::Element;
  using Pair = unsigned __int128;
  T highs[V::lanes], lows[V::lanes], quadrants[V::lanes];
  angle.store(highs);
  for (int lane = 0; lane < V::lanes; ++lane) {
    const double x = highs[lane];
    highs[lane] = lows[lane] = quadrants[lane] = static_cast<T>(kNan);
    if (!(x >= 1 && x <= Format<double>::huge)) continue;
    uint64_t bits;
    memcpy(&bits, &x, sizeof bits);
    const uint64_t significand = (bits & ((1ull << 52) - 1)) | (1ull << 52);
    const int start = static_cast<int>(bits >> 52) - 1075 - 2 + 64;  // the table begins with 64 zeros
    Pair products[3];
    for (int i = 0; i < 3; ++i) {
      const Pair words = Pair{two_over_pi_word(start / 64 + i)} << 64 | two_over_pi_word(start / 64 + i + 1);
      products[i] = Pair{significand} * static_cast<uint64_t>(words >> (64 - start % 64));
    }
    const Pair turns = (products[0] << 64) + products[1] + (products[2] >> 64);  // 2 whole bits, 126 of fraction
    const Pair fraction = turns << 2;                                            // signed, in [-1/2, 1/2)
    const double top = static_cast<double>(static_cast<int64_t>(fraction >> 64) >> 11) * 0x1p-53;
    const double middle = static_cast<double>(static_cast<uint64_t>(fraction >> 22) & ((1ull << 53) - 1)) * 0x1p-106;
    const double bottom = static_cast<double>(static_cast<uint64_t>(fraction) & ((1ull << 22) - 1)) * 0x1p-128;
    const double high = top + middle;
    highs[lane] = static_cast<T>(high);
    lows[lane] = static_cast<T>((high - highs[lane]) + ((middle - (high - top)) + bottom));
    quadrants[lane] = static_cast<T>(static_cast<int>((turns + (Pair{1} << 125)) >> 126));
  }
  const Wide<V> rest = Wide<V>{V::load(highs), V::load(lows)} * wide_constant<V>(kPi / 2, kPiRest / 2);
  return {(V::load(quadrants) + kRoundingShift<V>).bits(), exact_ordered_sum(rest.high, rest.low)};
}

// For an angle >= 0. Subtracts pi / 2 in three parts (Cody and Waite 1980); the first step is exact.
// Without kWide, the low part of the result is not worth reading.
template <bool kWide, class V> GRADOPS_INLINE ReducedAngle<V> reduce_angle(V angle) {
  const V shifted = fma(angle, 2 / kPi, kRoundingShift<V>), n = shifted - kRoundingShift<V>;
  const V head = fma(n, -kHalfPi1<V>, angle);
  ReducedAngle<V> reduced{shifted.bits(), {fma(n, -kHalfPi3<V>, fma(n, -kHalfPi2<V>, head)), 0}};
  if constexpr (kWide) {
    const Wide<V> second = exact_product(n, V(-kHalfPi2<V>)), sum = exact_ordered_sum(head, second.high);
    reduced.rest = exact_ordered_sum(sum.high, fma(n, -kHalfPi3<V>, sum.low + second.low));
  }
  // Up to here the rounded 2 / pi widens the rest by under 1%, which the fitted polynomials allow for.
  const auto large = angle > by_type<V>(0x1p17, 0x1p44);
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
