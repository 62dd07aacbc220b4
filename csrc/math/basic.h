// Small tools on numbers: polynomials, classification, and exact work on exponents.
#pragma once

#include <type_traits>

#include "number.h"

namespace gradops::math {

// A constant that depends on the precision.
template <class V> GRADOPS_INLINE constexpr double by_type(double if_float, double if_double) {
  return V::is_single ? if_float : if_double;
}

// a b + c. Without a fast fma, rounding the product costs a polynomial little accuracy.
template <class V> GRADOPS_INLINE V multiply_add(V a, V b, V c) {
  if constexpr (V::R::has_fast_fma) {
    return fma(a, b, c);
  } else {
    return a * b + c;
  }
}

template <class V> struct EvenAndOdd {
  V even, odd;
};

// The polynomials in `square` that have every other coefficient.
template <class V, class... Rest>
GRADOPS_INLINE EvenAndOdd<V> both_halves(V square, double c0, double c1, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return {c0, c1};
  } else if constexpr (sizeof...(rest) == 1) {
    return {multiply_add<V>(rest..., square, c0), c1};
  } else {
    const EvenAndOdd<V> later = both_halves(square, rest...);
    return {multiply_add<V>(later.even, square, c0), multiply_add<V>(later.odd, square, c1)};
  }
}

// c0 + x (c1 + x (c2 + ...)). A long Horner chain is bound by latency, so its later terms are split into even and odd
// chains. The first two terms dominate the rounding error, and stay in Horner form.
template <int kDone = 0, class V, class... Rest> GRADOPS_INLINE V polynomial(V x, double c0, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return c0;
  } else if constexpr (kDone == 2 && sizeof...(rest) >= 11) {
    const EvenAndOdd<V> halves = both_halves(x * x, c0, rest...);
    return multiply_add(halves.odd, x, halves.even);
  } else {
    return multiply_add<V>(polynomial<kDone + 1>(x, rest...), x, c0);
  }
}

// Whether V may use a GPU's approximate instructions. With them, activations in half types are memory-bound.
template <class V> constexpr bool kEstimates = V::is_for_halves && requires { &V::R::estimate_exp2; };

// a / b for a b from 2^-126 to 2^126.
template <class V> GRADOPS_INLINE V moderate_quotient(std::type_identity_t<V> a, V b) {
  if constexpr (kEstimates<V>) {
    b.r[0] = V::R::estimate_reciprocal(b.r[0]);
    return a * b;
  } else {
    return a / b;
  }
}

// NaN passes.
template <class V> GRADOPS_INLINE V clamp(V x, double low, double high) { return min(V(high), max(V(low), x)); }

template <class V> GRADOPS_INLINE typename V::Mask is_finite(V x) { return abs(x) <= V::huge; }
template <class V> GRADOPS_INLINE typename V::Mask is_positive_normal(V x) { return (x >= V::tiny) & (x <= V::huge); }
template <class V> GRADOPS_INLINE typename V::Mask is_whole(V x) { return round(x) == x; }

// Compares the bits as integers where it can, since float comparisons compete with multiplications for the FP units.
template <class V> GRADOPS_INLINE bool all_positive_normal(V x) {
  if constexpr (requires { &V::R::template all_under<1>; }) {
    const auto least = V(V::tiny).bits();
    return V::R::all_under((x.bits() - least).r, (V(kInfinity).bits() - least).r[0]);
  } else {
    return all(is_positive_normal(x));
  }
}

// Whether every lane is finite, and with kIsNormal also normal. AVX-512 has one instruction for that.
template <bool kIsNormal, class V> GRADOPS_INLINE bool all_finite(V x) {
  if constexpr (requires { &V::R::template is_in<1>; }) {
    constexpr int kNanOrInfinite = 0x99, kZeroOrSubnormal = 0x26;
    typename V::Mask is_other;
    GRADOPS_ALWAYS_UNROLL
    for (size_t k = 0; k < std::extent_v<decltype(x.r)>; ++k)
      is_other.r[k] = V::R::template is_in<kNanOrInfinite | (kIsNormal ? kZeroOrSubnormal : 0)>(x.r[k]);
    return !any(is_other);
  } else {
    return kIsNormal ? all_positive_normal(abs(x)) : all(is_finite(x));
  }
}

// -1, 0, 1 or NaN.
template <class V> GRADOPS_INLINE V sign(V x) { return select(x > 0, 1, select(x < 0, -1, abs(x))); }

// The unit in the last place of this number is 1. Adding it to |x| < 1 / (2 epsilon) therefore rounds x to a whole
// number, and leaves that in the low bits of the sum.
template <class V> constexpr double kRoundingShift = 1.5 / V::epsilon;

// 2^(n + lift) for a whole sum in the range of normal exponents.
template <class V> GRADOPS_INLINE V power_of_two(V n, int lift = 0) {
  return V::from_bits((n + (kRoundingShift<V> + V::bias + lift)).bits() << V::fraction_bits);
}

// x 2^n for a whole n of up to twice the range of normal exponents.
template <class V> GRADOPS_INLINE V scale(V x, V n) {
  if constexpr (V::R::has_scale) {
    return V::native_scale(x, n);
  } else {
    const auto fields = (n + (kRoundingShift<V> + 2 * V::bias)).bits(), half = fields >> 1;  // of two exponents
    return x * V::from_bits(half << V::fraction_bits) * V::from_bits((fields - half) << V::fraction_bits);
  }
}

// x 2^n for any finite whole n. Three normal factors suffice to overflow or underflow any x.
template <class V> GRADOPS_INLINE V scale_far(V x, V n) {
  if constexpr (V::R::has_scale) {
    return V::native_scale(x, n);
  } else {
    n = clamp(n, -3 * (V::bias - 2), 3 * (V::bias - 2));
    const V third = round(n * (1.0 / 3)), step = power_of_two(third);
    return x * step * step * power_of_two(fma(third, -2, n));
  }
}

// fraction * 2^exponent. Multiplying the fraction first and scaling last keeps a product exact to the end of the
// range, where the plain factor would overflow or be subnormal.
template <class V> struct Scaled {
  V fraction, exponent;
  GRADOPS_INLINE V value() const { return scale(fraction, exponent); }
  GRADOPS_INLINE V times(V factor) const { return scale(fraction * factor, exponent); }
};

// The same for an exponent from -(bias + 79) to 40 and a result under 2^40. One variable factor then suffices.
template <class V> struct ScaledDown {
  V fraction, exponent;
  GRADOPS_INLINE V value() const { return times(1); }
  GRADOPS_INLINE V times(V factor) const {
    if constexpr (V::R::has_scale) return scale(fraction * factor, exponent);
    return fraction * factor * power_of_two(exponent, 80) * 0x1p-80;
  }
};

// The exponent that a number's exponent field stands for, once that is shifted to the low bits.
template <class V> GRADOPS_INLINE V exponent_in(typename V::Bits field) {
  return V::from_bits(field | V(kRoundingShift<V>).bits()) - (kRoundingShift<V> + V::bias);
}

// A positive normal x, with the fraction in [sqrt(1/2), sqrt(2)).
template <class V> GRADOPS_INLINE Scaled<V> split_normal(V x) {
  const auto root_half = V(0.70710678118654752).bits();
  const auto shifted = x.bits() + (V(1).bits() - root_half);  // the exponent field now steps at sqrt(1/2)
  constexpr auto fraction_mask = (typename V::Word{1} << V::fraction_bits) - 1;
  return {V::from_bits((shifted & fraction_mask) + root_half), exponent_in<V>(shifted >> V::fraction_bits)};
}

// split_normal's exponent of an x >= 0, clamped so that 2^exponent and its inverse are both normal.
template <class V> GRADOPS_INLINE V moderate_exponent(V x) {
  return split_normal(clamp(x, V::tiny, 1 / V::tiny)).exponent;
}

// split_normal for any positive finite x.
template <class V> GRADOPS_INLINE Scaled<V> split(V x) {
  const auto subnormal = x < V::tiny;
  if (!any(subnormal)) [[likely]]
    return split_normal(x);
  const Scaled<V> parts = split_normal(x * select(subnormal, 1 / V::epsilon, 1));
  return {parts.fraction, parts.exponent - select(subnormal, V::fraction_bits, 0)};
}

// The same with a whole fraction in [1 / epsilon, 2 / epsilon): the exponent is that of the last place.
template <class V> GRADOPS_INLINE Scaled<V> split_whole(V x) {
  const auto [fraction, exponent] = split(x);
  return {fraction * select(fraction < 1, 2 / V::epsilon, 1 / V::epsilon),
          exponent - select(fraction < 1, V::fraction_bits + 1, V::fraction_bits)};
}

}  // namespace gradops::math
