// Numbers of twice the working precision, as unevaluated sums (Dekker 1971).
#pragma once

#include "basic.h"

namespace gradops::math {

template <class V> struct Wide {
  V high, low;
};

// The constant nearest + rest, where `nearest` is its nearest double.
template <class V> GRADOPS_INLINE Wide<V> wide_constant(double nearest, double rest) {
  const double high = static_cast<typename V::Element>(nearest);
  return {high, (nearest - high) + rest};
}

template <class V> GRADOPS_INLINE Wide<V> exact_product(V a, V b) {
  const V high = a * b;
  return {high, fma(a, b, -high)};
}

template <class V> GRADOPS_INLINE Wide<V> exact_sum(V a, V b) {
  const V high = a + b, b_part = high - a;
  return {high, (a - (high - b_part)) + (b - b_part)};
}

// Cheaper, when a is a multiple of b's last place: |a| >= |b| and a = 0 both suffice.
template <class V> GRADOPS_INLINE Wide<V> exact_ordered_sum(V a, V b) {
  const V high = a + b;
  return {high, b - (high - a)};
}

template <class V> GRADOPS_INLINE Wide<V> operator-(Wide<V> a) { return {-a.high, -a.low}; }

template <class V> GRADOPS_INLINE Wide<V> operator+(Wide<V> a, Wide<V> b) {
  const Wide<V> sum = exact_sum(a.high, b.high);
  return {sum.high, sum.low + (a.low + b.low)};
}

template <class V> GRADOPS_INLINE Wide<V> operator*(Wide<V> a, V b) {
  const Wide<V> product = exact_product(a.high, b);
  return {product.high, fma(a.low, b, product.low)};
}

template <class V> GRADOPS_INLINE Wide<V> operator*(Wide<V> a, Wide<V> b) {
  const Wide<V> product = a * b.high;
  return {product.high, fma(a.high, b.low, product.low)};
}

template <class V> GRADOPS_INLINE Wide<V> choose(typename V::Mask mask, Wide<V> a, Wide<V> b) {
  return {select(mask, a.high, b.high), select(mask, a.low, b.low)};
}

// Limits |a| to `limit`. The low part of a number that is cut off may be NaN, and is dropped.
template <class V> GRADOPS_INLINE Wide<V> clamp_size(Wide<V> a, double limit) {
  return {clamp(a.high, -limit, limit), select(abs(a.high) < limit, a.low, 0)};
}

}  // namespace gradops::math
