// The exponential and the functions built on it alone.
#pragma once

#include "far.h"
#include "fitted.h"
#include "wide.h"

namespace gradops::math {

// exp(-limit) is under half the smallest subnormal even when multiplied by the limit, and exp(limit) overflows.
template <class V> constexpr double kExpLimit = V::is_single ? 110 : 760;

// x = n ln 2 + r, with n whole and |r| <= ln 2 / 2.
template <class V> struct Ln2Reduction {
  V n, r;
};

// r is exact, but n * kLn2Tail has yet to be subtracted from it.
template <class V> GRADOPS_INLINE Ln2Reduction<V> reduce_by_ln2_head(V x) {
  const V n = fma(x, kLog2E, kRoundingShift<V>) - kRoundingShift<V>;
  return {n, fma(n, -kLn2Head<V>, x)};
}

template <class V> GRADOPS_INLINE V less_multiple_of_ln2(V x, V n) {
  return V::is_for_halves ? fma(n, -kLn2, x) : fma(n, -kLn2Tail<V>, fma(n, -kLn2Head<V>, x));
}

template <class V> GRADOPS_INLINE Ln2Reduction<V> reduce_by_ln2(V x) {
  const V n = reduce_by_ln2_head(x).n;
  return {n, less_multiple_of_ln2(x, n)};
}

template <class V> GRADOPS_INLINE V exp_reduced(V r) { return fma(fma(fitted::exp_tail(r), r, 1), r, 1); }

// exp(x) / 2^n, for the whole n that is nearest to x / ln 2.
template <class V> GRADOPS_INLINE V exp_over_power_of_two(V x, V n) {
  if constexpr (kEstimates<V>) {
    V fraction;
    fraction.r[0] = V::R::estimate_exp2(fma(x, kLog2E, -n).r[0]);
    return fraction;
  } else {
    return exp_reduced(less_multiple_of_ln2(x, n));
  }
}

// exp(x). The caller keeps |x| within about kExpLimit.
template <class V> GRADOPS_INLINE Scaled<V> exp_scaled(V x) {
  const V n = reduce_by_ln2(x).n;
  return {exp_over_power_of_two(x, n), n};
}

// exp multiplies the relative error of its argument by |x|, so an argument that was computed must be wide.
template <class V> GRADOPS_INLINE Scaled<V> exp_scaled(Wide<V> x) {
  if constexpr (V::is_for_halves) return exp_scaled(x.high);
  const auto [n, r] = reduce_by_ln2_head(x.high);
  return {exp_reduced(r + fma(n, -kLn2Tail<V>, x.low)), n};
}

// The same with under half an ulp of error before the last rounding, so that a representable result is exact.
template <class V> GRADOPS_INLINE Scaled<V> exp_scaled_faithfully(Wide<V> x) {
  if constexpr (V::is_for_halves) return exp_scaled(x.high);
  const auto [n, head] = reduce_by_ln2_head(x.high);
  const V tail = fma(n, -kLn2Tail<V>, x.low), r = head + tail;
  const Wide<V> linear = exact_ordered_sum(V(1), head);
  return {linear.high + fma(r * r, fitted::exp_tail(r), linear.low + tail), n};
}

template <class V> GRADOPS_INLINE V exp(V x) { return exp_scaled(clamp(x, -kExpLimit<V>, kExpLimit<V>)).value(); }

// No product of three numbers brings exp(-kFarExpLimit) back into range.
template <class V> constexpr double kFarExpLimit = 4 * kExpLimit<V>;

template <class V> GRADOPS_OUTLINE Far<V> far_exp(Wide<V> x) { return exp_scaled(clamp_size(x, kFarExpLimit<V>)); }
template <class V> GRADOPS_INLINE Far<V> far_exp(V x) { return far_exp(Wide<V>{x, 0}); }

// For a plain or wide x from -kExpLimit to 27, where exp(x) nears 2^40.
template <class Argument> GRADOPS_INLINE auto exp_scaled_down(Argument x) {
  const auto power = exp_scaled(x);
  return ScaledDown<decltype(power.fraction)>{power.fraction, power.exponent};
}

// exp(-|x|), which never overflows.
template <class V> GRADOPS_INLINE ScaledDown<V> decay(V x) {
  return exp_scaled_down(max(V(-kExpLimit<V>), copysign(x, V(-1))));
}

template <class V> GRADOPS_INLINE ScaledDown<V> decay(Wide<V> x) {
  const V size = abs(x.high);
  return exp_scaled_down(
      -Wide<V>{min(V(kExpLimit<V>), size), select(size < kExpLimit<V>, flip_sign(x.low, x.high), 0)});
}

// exp(x) - 1 for |x| <= 80, where 2^n is normal.
template <class V> GRADOPS_INLINE V expm1_moderate(V x) {
  const auto [n, r] = reduce_by_ln2(x);
  const V power = power_of_two(n);
  return fma(power, fma(r * r, fitted::exp_tail(r), r), power - 1);
}

template <class V> GRADOPS_OUTLINE V exp_outlined(V x) { return exp(x); }

template <class V> GRADOPS_INLINE V expm1(V x) {
  const V y = copysign(expm1_moderate(max(V(-40), x)), x);  // exp(-40) is under half an ulp of 1
  const auto large = x > 80;
  if (any(large)) [[unlikely]]
    return select(large, exp_outlined(x), y);
  return y;
}

// exp(-|x|) and 1 - exp(-|x|), both to full relative accuracy.
template <class V> struct Complements {
  V small, rest;
};

template <class V> GRADOPS_INLINE Complements<V> decay_and_rest(V x) {
  const auto [n, r] = reduce_by_ln2(-min(V(kExpLimit<V>), abs(x)));
  const V less_1 = fma(r * r, fitted::exp_tail(r), r), power = power_of_two(max(V(-60), n));  // 1 - 2^-60 rounds to 1
  return {scale(1 + less_1, n), fma(-power, less_1, 1 - power)};
}

// 2^x for finite x. A whole x gives a fraction of exactly 1.
template <class V> GRADOPS_INLINE Scaled<V> exp2_scaled(V x) {
  const V n = round(x), r = x - n;
  return {fma(fitted::exp2_tail(r), r, 1), n};
}

// 1 / (1 + exp(-x)). Both sides are scaled down, so the divisor stays finite while the result is not yet 0.
template <class V> GRADOPS_INLINE V logistic(V x) {
  constexpr int kDrop = V::is_single ? 32 : 80;  // so that kExpLimit / ln 2 - kDrop is at most the highest exponent
  const auto [fraction, exponent] = exp_scaled(clamp(-x, -40, kExpLimit<V>));  // 1 + exp(-40) rounds to 1
  const V unit = power_of_two(V(-kDrop));
  // Where the divisor passes 2^126 in float, an estimate gives 0, which is right.
  return moderate_quotient(unit, fma(fraction, power_of_two(exponent, -kDrop), unit));
}

// factor e / (1 + e)^2, for a power of two `factor`. Both sides are scaled up: e is subnormal before the result is.
template <class V> GRADOPS_INLINE V logistic_slope(ScaledDown<V> e, double factor = 1) {
  const V lifted = e.fraction * power_of_two(e.exponent, 80);
  return moderate_quotient(lifted, fma(lifted, fma(lifted, 0x1p-80 / factor, 2 / factor), 0x1p80 / factor));
}

// The logistic function of x, given e = exp(-|x|).
template <class V> GRADOPS_INLINE V logistic(V x, V e) { return moderate_quotient(select(x < 0, e, 1), 1 + e); }

}  // namespace gradops::math
