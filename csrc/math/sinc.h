// sin(pi x) / (pi x), and its derivatives without their cancellation near 0.
#pragma once

#include "trig.h"

namespace gradops::math {

// `a` is finite and not negative, and `angle` is pi a.
template <class V> GRADOPS_INLINE V sinc_of(V a, ReducedAngle<V> angle) {
  return select(a < V::epsilon, 1, sin_of(angle) / (kPi * a) + 0);  // + 0 turns -0 into 0
}

template <class V> GRADOPS_INLINE V sinc(V x) {
  const V a = min(V(V::huge), abs(x));
  return sinc_of(a, reduce_half_turns(a));
}

template <class V> GRADOPS_INLINE V sinc_slope(V x) {
  const V a = min(V(V::huge), abs(x));
  const ReducedAngle<V> angle = reduce_half_turns(a);
  const V far = select(abs(x) == kInfinity, 0, (cos_of(angle) - sinc_of(a, angle)) / a);
  return flip_sign(select(a < 0.5, a * fitted::sinc_slope_ratio(a * a), far), x);
}

// j_n(t) / t^n at t = pi x, for the spherical Bessel function j_n. Order 0 is sinc, and the slope of each order is
// -pi^2 x times the next. The recurrence is stable from t = n on, and the series serves below that.
template <class V> GRADOPS_OUTLINE V bessel_ratio(V x, int n) {
  const V a = min(V(V::huge), abs(x)), t_squared = kPi * kPi * a * a;
  V series = 1, lower = cos_pi(a), upper = sinc(a);
  for (int k = 12 + 2 * n; k > 0; --k) series = fma(series, t_squared * (-0.5 / (k * (2.0 * (n + k) + 1))), 1);
  for (int k = 0; k < n; ++k) {
    const V next = fma(upper, 2.0 * k + 1, -lower) / t_squared;
    lower = upper;
    upper = next;
    series = series / (2.0 * k + 3);
  }
  return select(a < (n + 1) / kPi, series, upper);
}

}  // namespace gradops::math
