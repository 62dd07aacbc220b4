// How a quantile x of the Gamma(a, 1) distribution moves with a: g = -(dP/da) / (dP/dx). See docs/special.md.
// N is a Number for g itself, and a Dual in a and log x for its partials.
#pragma once

#include "dual.h"
#include "incomplete_gamma_fitted.h"
#include "polygamma.h"

namespace gradops::math {

// Which of the three methods each lane uses. The series is used for x < a + reach.
template <class V> struct GammaRegions {
  typename V::Mask uniform, series, fraction;

  GRADOPS_INLINE GammaRegions(V a, V x, double reach)
      : uniform((a >= fitted::kLargeShape<V>)&(x >= a * (1.0 / 3)) & (x * (1.0 / 3) <= a)),
        series(~uniform & (x < a + reach)),
        fraction(~(uniform | series)) {}
};

// A sum or a continued fraction, and its derivative in a.
template <class N> struct WithShapeSlope {
  N value, by_shape;
};

template <class N> struct GammaExpansions {
  WithShapeSlope<N> series;    // the sum of x^n / ((a + 1) ... (a + n)) over n >= 0
  WithShapeSlope<N> fraction;  // Legendre's continued fraction, less x
};

// Both run backwards from a fixed depth.
// The fraction's error falls like exp(-4 sqrt(depth x)). The series is slowest just under kLargeShape, where its terms
// are under an ulp after 22 or 44; for larger shapes each is under a third of the one before.
template <class N, class V>
GRADOPS_INLINE GammaExpansions<N> gamma_expansions(const GammaRegions<V>& regions, N a, N x, int depth) {
  constexpr int terms = V::is_single ? 22 : 44;
  constexpr double kRoom = 128;  // over any depth, so that the numerator n (a - n) / kRoom cannot overflow
  const N gap = x - a, lifted = x + by_type<V>(0x1p-60, 0x1p-200);  // too small to matter, but keeps the terms normal
  N sum = 1, sum_slope = 0;
  N numerator = 0, reciprocal = 0, rest_slope = 0;  // numerator * reciprocal is added to x - a + 2 n + 1
  GRADOPS_NO_UNROLL
  for (int n = any(regions.fraction) ? depth : 0; n > 0; --n) {
    const N index = n;
    reciprocal = kRoom / fma(numerator, reciprocal, gap + (2 * n + 1));
    numerator = (a - index) * (n / kRoom);
    rest_slope = fma(numerator * reciprocal, 1 - rest_slope, index) * (reciprocal * (1 / kRoom));
  }
  GRADOPS_NO_UNROLL
  for (int n = any(regions.series) ? terms : 0; n > 0; --n) {
    const N inverse = 1 / (a + n), ratio = lifted * inverse;
    sum_slope = ratio * fma(-sum, inverse, sum_slope);
    sum = fma(ratio, sum, N(1));
  }
  return {{sum, sum_slope}, {fma(numerator, reciprocal, 1 - a), rest_slope - 1}};
}

// digamma(a + 1) - log(x). Subtracting the exponents first keeps it accurate where both terms are large.
template <class V> GRADOPS_INLINE V digamma_less_log_of(V a, LogParts<V> x) {
  const auto large = a >= 3;
  const V u = 1 / a;
  const LogParts<V> log_a = log_parts(select(large, a, 1));
  const V rest = select(large, digamma_less_log(u), digamma_near_two(a)) + select(a < 1, 0, u);
  return fma(log_a.exponent - x.exponent, kLn2, log_a.rest - x.rest) + rest;
}

// g / x in the series region, since x may underflow there, and g elsewhere. `gap` is digamma(a + 1) - log(x).
// kTimesShape multiplies the result by a, by leaving out a division: that removes the pole at a = 0 exactly.
// `share` scales those terms of the continued fraction that lack this pole.
template <bool kTimesShape, class N, class V>
GRADOPS_INLINE N quantile_slope_in(const GammaRegions<V>& regions, N a, N x, N gap, N share = 1) {
  const N w = 1 / a, factor_over_a = kTimesShape ? N(1) : w, factor = kTimesShape ? a : share;
  N y = 0;
  if (!all(regions.uniform)) {
    // With x >= a + reach, these depths give exp(-18) and exp(-39).
    const auto [series, fraction] = gamma_expansions(regions, a, x, V::is_single ? 24 : 48);
    const N from_fraction = fma(-factor, gap + fraction.by_shape / (x + fraction.value), factor_over_a);
    y = select(regions.series, fma(gap, series.value, -series.by_shape) * factor_over_a,
               from_fraction / (1 + fraction.value / x));
  }
  if (any(regions.uniform)) {
    y = select(regions.uniform, factor * fitted::implicit_gradient((0.5 * x - 0.5 * a) / (0.5 * x + 0.5 * a), w), y);
  }
  return y;
}

// A point (a, x). `log_x` is given too, because a log-space draw may lie far below the smallest x.
template <class V> struct GammaPoint {
  V a, x;
  LogParts<V> log_x;

  // Below this shape, the product a g is constant to working precision. So raised() evaluates g at this shape, and
  // growth() scales it afterwards. That keeps 1 / a^2 from overflowing.
  static constexpr double kLeastShape = by_type<V>(0x1p-40, 0x1p-80);
  GRADOPS_INLINE GammaPoint raised() const { return {select((a > 0) & (a < kLeastShape), kLeastShape, a), x, log_x}; }
  GRADOPS_INLINE V growth() const { return select((a > 0) & (a < kLeastShape), kLeastShape / a, 1); }

  // With a larger reach the series cancels, and with a smaller one the continued fraction converges slowly.
  GRADOPS_INLINE GammaRegions<V> regions() const { return {a, x, by_type<V>(0.875, 2)}; }
};

template <class V> GRADOPS_INLINE GammaPoint<V> gamma_point(V a, V x) { return {a, x, log_parts(x)}; }
template <class V> GRADOPS_INLINE GammaPoint<V> gamma_point_at_log(V a, V log_x) { return {a, exp(log_x), {0, log_x}}; }

// The slope in a of x, and of log x.
template <class V> struct QuantileSlopes {
  V of_x, of_log_x;
};

template <class V> GRADOPS_OUTLINE QuantileSlopes<V> quantile_slopes(GammaPoint<V> given) {
  const GammaPoint<V> p = given.raised();
  const GammaRegions<V> regions = p.regions();
  const V y = quantile_slope_in<false>(regions, p.a, p.x, digamma_less_log_of(p.a, p.log_x));
  const V slope = select((p.a > 0) & (p.x >= 0), y, kNan);
  const V growth = given.growth();
  return {select(regions.series, p.x * slope, slope) * growth, select(regions.series, slope, slope / p.x) * growth};
}

// The partials of those: of the first in a and x, and of the second in a and log x.
template <class V> struct QuantileCurvatures {
  V by_shape, by_x, log_by_shape, log_by_log_x;
};

// The partial in a is multiplied by `step`.
template <bool kTimesShape, class V>
GRADOPS_INLINE Dual<V> dual_quantile_slope(GammaPoint<V> p, V step = 1, V share = 1) {
  const Dual<V> gap{digamma_less_log_of(p.a, p.log_x), trigamma(p.a + 1) * step, -1};
  const Dual<V> slope =
      quantile_slope_in<kTimesShape, Dual<V>>(p.regions(), {p.a, step, 0}, {p.x, 0, p.x}, gap, {share, 0, 0});
  return select((p.a > 0) & (p.x >= 0), slope, Dual<V>{kNan, kNan, kNan});
}

template <class V> GRADOPS_OUTLINE QuantileCurvatures<V> quantile_curvatures(GammaPoint<V> given) {
  const GammaPoint<V> p = given.raised();
  const V growth = given.growth();
  // For a huge a, scale the partial by a. Otherwise 1 / a^2 would underflow before it is multiplied by x.
  const V step = select(p.a > 1 / p.kLeastShape, min(V(V::huge), p.a), 1);
  // At large x the partial in x is 1 / (a x^2) + 1 / x, and `growth` must scale only the first term.
  const auto [y, by_shape, by_log_x] = dual_quantile_slope<false>(p, step, 1 / growth);
  const auto over_x = p.regions().series;
  return {select(over_x, p.x * by_shape, by_shape) / step * growth * growth,
          select(over_x, (y + by_log_x) * growth, by_log_x / (p.x / growth)),
          select(over_x, by_shape, by_shape / p.x) / step * growth * growth,
          select(over_x, by_log_x, (by_log_x - y) / p.x) * growth};
}

}  // namespace gradops::math
