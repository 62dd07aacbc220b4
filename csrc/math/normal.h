// The tails of the normal distribution, and erfc, which is the same on another scale.
#pragma once

#include "erf.h"

namespace gradops::math {

// Here the density, and the tail with it, have underflowed: sqrt(2 kExpLimit).
template <class V> constexpr double kNormalLimit = by_type<V>(14.9, 39);
template <class V> constexpr double kErfcLimit = by_type<V>(10.5, 27.6);  // sqrt(kExpLimit)

// The slope of scaled_normal_tail, negated. It falls as 1 / a^2, and has its own fit because the plain formula cancels.
template <class V> GRADOPS_INLINE V scaled_normal_loss(V a) {
  const V u = 1 / (a + 4);
  return u * fitted::scaled_normal_loss(fma(u, -8, 1)) * u;
}

template <class V> GRADOPS_INLINE V erfcx_positive(V a) { return 2 * scaled_normal_tail(kRoot2 * a); }

template <class V> GRADOPS_INLINE V erfc(V x) {
  const V a = min(V(kErfcLimit<V>), abs(x)), tail = gaussian(a, 1).times(erfcx_positive(a));
  return select(x < 0, 2 - tail, tail);
}

template <class V> GRADOPS_INLINE V erfcx(V x) {
  const V mirrored = erfcx_positive(abs(x));
  if (!any(x < 0)) return mirrored;
  return select(x < 0, gaussian_reciprocal(min(V(kErfcLimit<V>), abs(x)), 1).times(2) - mirrored, mirrored);
}

template <class V> GRADOPS_INLINE V erfcx_slope(V x) {
  const V mirrored = -2 * kRoot2 * scaled_normal_loss(kRoot2 * abs(x)), a = min(V(kErfcLimit<V>), abs(x));
  if (!any(x < 0)) return mirrored;
  return select(x < 0, mirrored - gaussian_reciprocal(a, 1).times(4 * a), mirrored);
}

// The n-th derivative, for n >= 1, from y(k + 1) = 2 x y(k) + 2 k y(k - 1). From x = 2 on that cancels, so it runs
// downwards, as a continued fraction whose error after m terms is near exp(-2 x sqrt(2 m)).
template <class V> GRADOPS_OUTLINE V erfcx_derivative(V x, int n) {
  V lower = erfcx(x), upper = erfcx_slope(x), ratio = 0, product = upper;
  for (int k = 1; k < n; ++k) {
    const V next = 2 * fma(x, upper, k * lower);
    lower = upper;
    upper = next;
  }
  if (!any(x > 2)) return upper;
  for (int k = (V::is_single ? 20 : 70) + 4 * n; k > 1; --k) {
    ratio = k / (0.5 * ratio - x);  // y(k) / y(k - 1)
    if (k <= n) product = product * ratio;
  }
  return select(x > 2, product, upper);
}

template <class V> GRADOPS_INLINE V ndtr(V x) {
  const V a = min(V(kNormalLimit<V>), abs(x)), tail = gaussian(a, 0.5).times(scaled_normal_tail(a));
  return select(x < 0, tail, 1 - tail);
}

// sqrt(2) erfinv(2 p - 1) and its slope, as multiples of what erfinv's fits give, and with fits of their own for a p
// that is too small to change 2 p - 1. `gap` is 1 - (2 p - 1)^2, and w its negated logarithm.
template <class V> constexpr double kErfinvTailEnd = by_type<V>(15.9, 36);
template <class V> GRADOPS_INLINE V ndtri_gap(V p) { return 4 * fma(-p, p, p); }

template <class V> GRADOPS_INLINE V ndtri(V p) {
  const V w = -log(ndtri_gap(p)), y = kRoot2 * (fma(p, 2, -1) * erfinv_ratio(w));
  const auto far = w > kErfinvTailEnd<V>;
  if (!any(far)) [[likely]]
    return y;
  return select(far, flip_sign(select(w == kInfinity, w, sqrt(w) * fitted::ndtri_tail(log(w) - 4)), p - 0.5), y);
}

// The slope times the gap.
template <class V> GRADOPS_INLINE V ndtri_slope_ratio(V gap) {
  const V w = -log(gap), y = 2 * kRoot2 * erfinv_slope_ratio(w);
  const auto far = (w > kErfinvTailEnd<V>)&(gap > 0);
  if (!any(far)) [[likely]]
    return y;
  return select(far, fitted::ndtri_slope_tail(log(w) - 4) / sqrt(w), y);
}

template <class V> GRADOPS_INLINE Far<V> far_ndtri_slope(V p) {
  return Far(ndtri_slope_ratio(ndtri_gap(p))) / Far(ndtri_gap(p));
}

// For x < 0 the Gaussian factor may underflow, so its logarithm -x^2 / 2 is added separately.
template <class V> GRADOPS_INLINE V log_ndtr(V x) {
  const V a = abs(x), scaled = scaled_normal_tail(a), tail = gaussian(min(V(kNormalLimit<V>), a), 0.5).times(scaled);
  const V y = log_of_complement(select(x < 0, scaled, 1 - tail), select(x < 0, 1, tail));
  return select(x < 0, fma(-0.5 * a, a, y), copysign(y, V(-1)));
}

template <class V> GRADOPS_INLINE V log_ndtr_slope(V x) {
  const V a = abs(x), u = 1 / (a + 4), fit = fitted::scaled_normal_tail(fma(u, -8, 1));
  const ScaledDown<V> density = gaussian(min(V(kNormalLimit<V>), a), 0.5);
  const V ratio = kInverseRootTwoPi / select(x < 0, fit, 1 - density.times(u * fit));
  return select(x < 0, (a + 4) * ratio, density.times(ratio));
}

}  // namespace gradops::math
