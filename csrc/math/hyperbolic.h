// Hyperbolic functions and their inverses.
#pragma once

#include "exp.h"
#include "inverse_root.h"
#include "log.h"

namespace gradops::math {

template <class V> struct SinhCosh {
  V sinh, cosh;
};

// The addition theorem at |x| = n ln 2 + r needs no division, and overflows only where the result does.
template <class V> GRADOPS_INLINE SinhCosh<V> sinh_cosh(V x) {
  const auto [n, r] = reduce_by_ln2(min(V(kExpLimit<V>), abs(x)));
  const V z = r * r, sinh_r = fma(z * r, fitted::sinh_tail(z), r), cosh_r_less_1 = z * fitted::cosh_tail(z);
  // 2^(n - 1) is split into 2^79 in the terms and `rest`, which is then finite. Next to 1, 2^-60 is negligible.
  const V mirrored = power_of_two(-2 * min(V(30), n), 79), rest = power_of_two(n, -80);
  const V odd = 0x1p79 - mirrored, even = 0x1p79 + mirrored;
  return {flip_sign(fma(even, sinh_r, fma(odd, cosh_r_less_1, odd)) * rest, x),
          (even + fma(odd, sinh_r, even * cosh_r_less_1)) * rest};
}

template <class V> GRADOPS_INLINE V tanh(V x) {
  const V t = expm1_moderate(2 * min(V(20), abs(x)));  // tanh(20) rounds to 1
  return flip_sign(moderate_quotient(t, t + 2), x);
}

template <class V> GRADOPS_INLINE V sech_squared(V x) { return logistic_slope(decay(x + x), 4); }

// log(1 + t^2 / (2 + 2 t)) for t = expm1(|x|). From where exp(-2 |x|) is under half an ulp, it is |x| - ln 2.
template <class V> GRADOPS_INLINE V log_cosh(V x) {
  constexpr double linear_from = by_type<V>(9, 19);
  const V a = abs(x), t = expm1_moderate(min(a, V(linear_from)));
  return select(a < linear_from, log1p_moderate(t * (t / fma(t, 2, 2))), a - kLn2);
}

// Beyond this, x^2 + 1 and x^2 - 1 are x^2 to working precision; 2 x is still within kLog1pLimit.
template <class V> constexpr double kFarFromOne = 1 / V::epsilon;

// log(1 + excess) where the argument is moderate, and log(2 size) where it is far from 1.
template <class V> GRADOPS_INLINE V inverse_hyperbolic(V excess, V size, typename V::Mask moderate) {
  const V y = log1p_moderate(excess);
  if (!all(moderate)) [[unlikely]]
    return select(moderate, y, log_outlined(size) + kLn2);
  return y;
}

template <class V> GRADOPS_INLINE V asinh(V x) {
  const V a = abs(x);
  return flip_sign(inverse_hyperbolic(fma(a, a / (1 + sqrt(fma(a, a, 1))), a), a, a < kFarFromOne<V>), x);
}

template <class V> GRADOPS_INLINE V acosh(V x) {
  const V t = x - 1;
  return inverse_hyperbolic(t + sqrt(fma(t, t, t + t)), select(t < 0, kNan, x), (t >= 0) & (x < kFarFromOne<V>));
}

// atanh(a) = n ln(2) / 2 + atanh(s), where (1 + s) / (1 - s) is (1 + a) / (1 - a) over 2^n. That takes one division.
template <class V> GRADOPS_INLINE V atanh(V x) {
  const V a = abs(x), whole = round(a);  // splitting a so keeps both fmas below exact
  // A number's bits are its binary logarithm to within 0.09. Those of 1.125 restore the bias and add an eighth, which
  // keeps s from -0.07 to 1/3. A more negative s would cancel with the first term.
  const auto field = ((1 + a).bits() - (1 - a).bits() + V(1.125).bits()) >> V::fraction_bits;
  const V power = V::from_bits(field << V::fraction_bits);
  const V difference = fma(power, a - whole, fma(power, whole - 1, 1)) + a;  // 1 + a - 2^n (1 - a), rounded once
  const V s = difference / (2 + (a + a - difference)), z = s * s;
  const V y = fma(exponent_in<V>(field), kLn2 / 2, fma(0.5 * z * s, fitted::atanh_third_tail(z), s));
  if (all(a < 1)) [[likely]]
    return flip_sign(y, x);
  return flip_sign(select(a < 1, y, select(a == 1, kInfinity, kNan)), x);
}

// sqrt(x^2 + offset) for an offset of 1 or -1, also where x^2 overflows.
template <class V> GRADOPS_INLINE V root_of_square_plus(V x, double offset) {
  const V a = abs(x);
  return select(a < kFarFromOne<V>, sqrt(fma(a, a, offset)), a);
}

template <class V> GRADOPS_INLINE V inverse_root_of_square_plus(V x, double offset) {
  return inverse_root(fma(x, x, offset), [=] { return root_of_square_plus(x, offset); });
}

}  // namespace gradops::math
