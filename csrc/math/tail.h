// A tail of the Gamma or the Beta distribution at one point, and the pieces that both are made of.
#pragma once

#include "incomplete_gamma.h"

namespace gradops::math {

// The tail on a point's own side of the centre: factor * exp(exponent). The variable u is log x for the Gamma
// distribution, and logit x for the Beta. The density of u is log-concave for all shapes, and so is each tail.
template <class V> struct Tail {
  typename V::Mask is_lower;
  Wide<V> exponent;
  V factor;
  V rate;               // |d log(tail) / du|
  V tilt, bend, twist;  // the first three derivatives of log(density of u)

  GRADOPS_INLINE Far<V> size() const { return Far(factor) * far_exp(exponent); }
  // 1 - size(). A tail is near 1 only for a small shape, and then `factor` is 1, so expm1 applies.
  GRADOPS_INLINE V complement() const {
    const auto near_one = (factor == 1) & (exponent.high > -1);
    return select(near_one, -expm1_moderate(exponent.high + exponent.low), 1 - size().value());
  }
};

// x^a exp(-x) / gamma(a + 1) is this at x = a, times exp(-deviance) (Loader 2000).
template <class V> struct Peak {
  V factor, exponent;
};

template <class V> GRADOPS_OUTLINE Peak<V> peak(V a) {
  const auto large = a >= 3;
  const V u = 1 / a;
  const Peak<V> far{kInverseRootTwoPi / sqrt(a), -stirling_error(u)};
  if (all(large)) return far;
  return {select(large, far.factor, select(a < 1, 1, u)),
          select(large, far.exponent, fma(a, log(a) - 1, -lgamma_near_two(a)))};
}

template <class V> struct Deviance {
  Wide<V> size;  // x - a - a log(x / a)
  V log_ratio;   // log(x / a)
};

// x is passed twice: as gap = x - a, which is accurate near a, and as a wide fraction with an exponent.
template <class V> GRADOPS_OUTLINE Deviance<V> deviance(V a, Wide<V> gap, Wide<V> fraction, V exponent) {
  const Wide<V> half{0.5 * gap.high, 0.5 * gap.low};
  const auto near = (half.high >= a * (-1.0 / 3)) & (half.high <= a);
  Deviance<V> y{{0, 0}, 0};
  if (any(near)) {
    const Wide<V> sum = half + Wide<V>{a, 0};
    y = {gamma_exponent_near(a, half, sum), log1p_moderate(select(near, gap.high / a, 0))};
  }
  if (all(near)) return y;
  const Scaled<V> shape = split(a);
  const Wide<V> log_ratio = log_of_quotient<V>(fraction, {shape.fraction, 0}, exponent - shape.exponent);
  const Wide<V> far = gap + -(log_ratio * a);  // NaN where the product overflows
  return {choose(near, y.size, clamp_size<V>({min(far.high, V(V::huge)), far.low}, V::huge / 4)),
          select(near, y.log_ratio, log_ratio.high)};
}

}  // namespace gradops::math
