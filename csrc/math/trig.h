// Sine, cosine and tangent.
#pragma once

#include "angle_reduction.h"

namespace gradops::math {

template <class V> GRADOPS_INLINE V sin_of(ReducedAngle<V> angle) {
  const V r = angle.rest.high, z = r * r;
  const V y = select(angle.is_odd(), fma(z, fitted::cos_tail(z), 1), fma(z * r, fitted::sin_tail(z), r));
  return flip_sign(y, V::from_bits(angle.quadrant << (V::width - 2)));
}

template <class V> GRADOPS_INLINE V cos_of(ReducedAngle<V> angle) {
  return sin_of(ReducedAngle<V>{angle.quadrant + 1, angle.rest});
}

template <class V> GRADOPS_INLINE V sin(V x) { return flip_sign(sin_of(reduce_angle<false>(abs(x))), x); }
template <class V> GRADOPS_INLINE V cos(V x) { return cos_of(reduce_angle<false>(abs(x))); }
template <class V> GRADOPS_INLINE V sin_pi(V x) { return flip_sign(sin_of(reduce_half_turns(abs(x))), x); }
template <class V> GRADOPS_INLINE V cos_pi(V x) { return cos_of(reduce_half_turns(abs(x))); }

template <class V> GRADOPS_INLINE V tan(V x) {
  const ReducedAngle<V> angle = reduce_angle<false>(abs(x));
  const V r = angle.rest.high, z = r * r, t = fma(z * r, fitted::tan_tail(z), r);
  return flip_sign(select(angle.is_odd(), -1 / t, t), x);
}

// 1 + tan(x)^2 would double the tangent's error, so this takes the squared sine from a wide angle.
template <class V> GRADOPS_INLINE V sec_squared(V x) {
  const ReducedAngle<V> angle = reduce_angle<true>(abs(x));
  const Wide<V> z = angle.rest * angle.rest;
  const V sin_squared = z.high + fma(z.high * z.high, fitted::sin_squared_tail(z.high), z.low);
  return 1 / select(angle.is_odd(), sin_squared, 1 - sin_squared);
}

}  // namespace gradops::math
