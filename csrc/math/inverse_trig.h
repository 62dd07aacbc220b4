// Inverse trigonometric functions.
#pragma once

#include "fitted.h"
#include "wide.h"

namespace gradops::math {

// turns * pi - angle, with the rounding error of pi put back.
template <class V> GRADOPS_INLINE V pi_times_less(double turns, V angle) {
  const Wide<V> multiple = wide_constant<V>(turns * kPi, turns * kPiRest);
  return multiple.high - (angle - multiple.low);
}

// asin(a) for a <= 1/2. Above that, where asin is singular, acos(a) = 2 asin(sqrt((1 - a) / 2)).
template <class V> GRADOPS_INLINE V asin_or_acos(V a, typename V::Mask wants_acos) {
  const V z = select(wants_acos, fma(a, -0.5, 0.5), a * a), s = select(wants_acos, 2 * sqrt(z), a);
  return fma(s * z, fitted::asin_tail(z), s);
}

template <class V> GRADOPS_INLINE V asin(V x) {
  const auto outer = abs(x) > 0.5;
  const V angle = asin_or_acos(abs(x), outer);
  return flip_sign(select(outer, pi_times_less(0.5, angle), angle), x);
}

template <class V> GRADOPS_INLINE V acos(V x) {
  const auto outer = abs(x) > 0.5;
  const V angle = asin_or_acos(abs(x), outer);
  return select(outer, select(x < 0, pi_times_less(1, angle), angle), pi_times_less(0.5, flip_sign(angle, x)));
}

// For t in [0, 1].
template <class V> GRADOPS_INLINE V atan_of_ratio(V t) {
  const V z = t * t;
  return fma(z * t, fitted::atan_tail(z), t);
}

template <class V> GRADOPS_INLINE V atan(V x) {
  const V a = abs(x), angle = atan_of_ratio(min(1 / a, a));
  return flip_sign(select(a > 1, pi_times_less(0.5, angle), angle), x);
}

// Each octant is rounded once, so a right angle is the same from both sides.
template <class V> GRADOPS_INLINE V atan2(V y, V x) {
  const V rise = abs(y), run = abs(x);
  const auto steep = rise > run;
  const V ratio = min(run, rise) / max(rise, run);                 // this order propagates a NaN in either
  const V t = select(rise == run, select(run == 0, 0, 1), ratio);  // 0 / 0 and inf / inf
  const V angle = atan_of_ratio(t), flat = select(sign_bit(x), pi_times_less(1, angle), angle);
  return flip_sign(select(steep, pi_times_less(0.5, flip_sign(angle, x)), flat), y);
}

}  // namespace gradops::math
