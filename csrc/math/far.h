// A number with an exponent of any size, for the few slopes that are out of range.
#pragma once

#include "basic.h"

namespace gradops::math {

// fraction * 2^exponent. Operations do not renormalise, since a few of them cannot take the fraction far from 1. Zero,
// infinity and NaN are stored in the fraction.
template <class V> struct Far {
  V fraction, exponent;

  GRADOPS_INLINE Far(V fraction, V exponent) : fraction(fraction), exponent(exponent) {}
  GRADOPS_INLINE Far(double x) : Far(V(x)) {}
  GRADOPS_INLINE Far(V x) : Far(apart(x)) {}
  GRADOPS_INLINE Far(Scaled<V> x) : Far(apart(x.fraction)) { exponent = exponent + x.exponent; }

  GRADOPS_INLINE V value() const { return scale_far(fraction, exponent); }

  GRADOPS_INLINE friend Far operator-(Far a) { return {-a.fraction, a.exponent}; }
  GRADOPS_INLINE friend Far abs(Far a) { return {abs(a.fraction), a.exponent}; }
  GRADOPS_INLINE friend Far operator*(Far a, Far b) { return {a.fraction * b.fraction, a.exponent + b.exponent}; }
  GRADOPS_INLINE friend Far operator/(Far a, Far b) { return {a.fraction / b.fraction, a.exponent - b.exponent}; }
  GRADOPS_INLINE friend Far operator+(Far a, Far b) { return sum(a, b); }
  GRADOPS_INLINE friend Far fma(Far a, Far b, Far c) { return a * b + c; }
  GRADOPS_INLINE friend Far sqrt(Far a) {
    const V half = floor(0.5 * a.exponent);
    return {sqrt(a.fraction * (fma(half, -2, a.exponent) + 1)), half};
  }
  GRADOPS_INLINE static Far choose(typename V::Mask mask, Far a, Far b) {
    return {select(mask, a.fraction, b.fraction), select(mask, a.exponent, b.exponent)};
  }

 private:
  GRADOPS_OUTLINE static Far apart(V x) {
    const auto regular = (x != 0) & is_finite(x);
    const Scaled<V> parts = split(abs(x));
    return {select(regular, flip_sign(parts.fraction, x), x), select(regular, parts.exponent, 0)};
  }

  GRADOPS_OUTLINE static Far sum(Far a, Far b) {
    const V top = select(a.fraction == 0, b.exponent, select(b.fraction == 0, a.exponent, max(a.exponent, b.exponent)));
    return {scale_far(a.fraction, a.exponent - top) + scale_far(b.fraction, b.exponent - top), top};
  }
};

}  // namespace gradops::math
