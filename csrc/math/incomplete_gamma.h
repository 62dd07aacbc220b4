// The regularised incomplete gamma functions P and Q = 1 - P. Whichever is smaller is computed directly.
#pragma once

#include "erf.h"
#include "gamma_quantile.h"

namespace gradops::math {

// x - a - a log(x / a) for x / a in [1/3, 3], where its terms cancel. With t = (x - a) / (x + a) it is
// (x - a) t - 2 a (atanh(t) - t), whose second term is at most a fifth of the first. `gap` and `sum` are halved.
template <class V> GRADOPS_INLINE Wide<V> gamma_exponent_near(V a, Wide<V> gap, Wide<V> sum) {
  const V high = gap.high / sum.high;
  const Wide<V> t{high, (fma(-high, sum.high, gap.high) + fma(-high, sum.low, gap.low)) / sum.high}, z = t * t;
  const Wide<V> factor =
      wide_constant<V>(kTwoThirds, kTwoThirdsRest) + Wide<V>{z.high * fitted::atanh_half_tail(z.high), 0};
  const Wide<V> exponent = gap * t * V(2) + -(z * t * factor * a);
  return exact_ordered_sum(exponent.high, exponent.low);
}

template <class V> GRADOPS_INLINE Wide<V> gamma_exponent_near(V a, V x) {
  return gamma_exponent_near(a, exact_sum(0.5 * x, -0.5 * a), exact_sum(0.5 * x, 0.5 * a));
}

// x^a exp(-x) / gamma(a + 1) for positive finite a and x, to be scaled with scale_far.
template <class V> struct GammaPrefactor {
  Scaled<V> value;
  Wide<V> exponent;  // for a >= 3: x - a - a log(x / a)
  V log_x;
};

template <class V> GRADOPS_OUTLINE GammaPrefactor<V> gamma_prefactor(V a, V x) {
  const auto large = a >= 3, near = large & (x >= a * (1.0 / 3)) & (x * (1.0 / 3) <= a);
  const Wide<V> log_x = log_wide(split(x)), log_ratio = log_x + -log_wide(split(select(large, a, 1)));
  const Wide<V> far = exact_sum(x, select(large, -a, 0)) + -(log_ratio * a), close = gamma_exponent_near(a, x);
  // The far form is NaN where a log(x / a) overflows, and then so does the exponent.
  const Wide<V> exponent = clamp_size<V>(
      {select(near, close.high, min(far.high, V(V::huge))), select(near, close.low, far.low)}, kFarExpLimit<V>);
  const V log_gamma_rest = select(large, stirling_error(1 / a), lgamma_near_two(a));
  const Scaled<V> power = exp_scaled(-(exponent + Wide<V>{log_gamma_rest, 0}));
  const V factor = select(large, kInverseRootTwoPi / sqrt(a), select(a < 1, 1, 1 / a));
  return {{power.fraction * factor, power.exponent}, exponent, log_x.high};
}

// P = x^a / gamma(a + 1) (1 + a times this), the series in -x. For x < 2.
template <class V> GRADOPS_INLINE V alternating_gamma_series(V a, V x) {
  V sum = 0;
  GRADOPS_NO_UNROLL
  for (int n = V::is_single ? 14 : 24; n > 0; --n) sum = (1 / (a + n) + sum) * (x * (-1.0 / n));  // 2^n / n! fades
  return sum;
}

// Q for a < 1 and x < 2, where P is near 1: the leading 1 of that series is taken out exactly.
template <class V> GRADOPS_INLINE V upper_gamma_of_small_shape(V a, V x, V log_x) {
  const V sum = alternating_gamma_series(a, x);
  const V leading = expm1_moderate(max(V(-40), fma(a, log_x, -lgamma_near_two(a))));
  return -fma(leading + 1, a * sum, leading);
}

template <class V> struct GammaTails {
  V lower, upper;
};

template <class V> GRADOPS_OUTLINE GammaTails<V> gamma_tails(V a, V x) {
  const GammaRegions<V> regions(a, x, 0.875);
  const auto [prefactor, exponent, log_x] = gamma_prefactor(a, x);
  const auto is_lower = regions.series | (regions.uniform & (x < a));
  V tail = 0;
  if (!all(regions.uniform)) {
    // A small reach keeps 1 - P accurate, but needs this depth for errors of exp(-19) and exp(-39).
    const auto [series, fraction] = gamma_expansions(regions, a, x, V::is_single ? 26 : 108);
    tail = scale_far(prefactor.fraction * select(regions.series, series.value, a / (x + fraction.value)),
                     prefactor.exponent);
  }
  if (any(regions.uniform)) {  // Temme (1979): a normal tail and a smooth correction
    const V t = (0.5 * x - 0.5 * a) / (0.5 * x + 0.5 * a), correction = fitted::temme_correction(t, 1 / a) / sqrt(a);
    const V scaled = scaled_normal_tail(sqrt(2 * exponent.high)) + select(is_lower, -correction, correction);
    const Scaled<V> fall = exp_scaled(-exponent);
    tail = select(regions.uniform, scale_far(fall.fraction * scaled, fall.exponent), tail);
  }
  tail = min(V(1), tail);
  GammaTails<V> tails{select(is_lower, tail, 1 - tail), select(is_lower, 1 - tail, tail)};
  const auto small_shape = regions.series & (a < 1) & (tail > 0.5);
  if (any(small_shape)) tails.upper = select(small_shape, upper_gamma_of_small_shape(a, x, log_x), tails.upper);
  // As in torch, one of a and x may be 0 or infinite, but not both at the same end.
  const auto inside = (a > 0) & (x > 0) & is_finite(a) & is_finite(x);
  const V edge = select((a >= 0) & (x >= 0) & (a != x), select(x > a, 1, 0), kNan);
  return {select(inside, tails.lower, edge), select(inside, tails.upper, 1 - edge)};
}

template <class V> struct GammaTailSlopes {
  V by_shape, by_x;
};

// The partials of P at a positive finite point: the density in x, and -g times that in a.
template <class V> GRADOPS_OUTLINE GammaTailSlopes<Scaled<V>> scaled_gamma_slopes(V a, V x) {
  const Scaled<V> prefactor = gamma_prefactor(a, x).value, shape = split(a), point = split(x);
  const GammaPoint<V> raised = gamma_point(a, x).raised();
  return {{-quantile_slopes(raised).of_log_x * raised.a * prefactor.fraction, prefactor.exponent},
          {prefactor.fraction * shape.fraction / point.fraction, prefactor.exponent + shape.exponent - point.exponent}};
}

template <class V> GRADOPS_OUTLINE GammaTailSlopes<V> lower_gamma_slopes(V a, V x) {
  const auto scaled = scaled_gamma_slopes(a, x);
  const V by_shape = scale_far(scaled.by_shape.fraction, scaled.by_shape.exponent);
  const V by_x = scale_far(scaled.by_x.fraction, scaled.by_x.exponent);
  const auto valid = (a > 0) & (x >= 0), inside = valid & (x > 0) & is_finite(a) & is_finite(x);
  const V density_at_edge = select((x == 0) & (a <= 1), select(a == 1, 1, kInfinity), 0);
  return {select(inside, by_shape, select(valid, 0, kNan)), select(inside, by_x, select(valid, density_at_edge, kNan))};
}

// The partials of log |dP/da|, which is log(a g / x) plus the log of the prefactor.
template <class V> GRADOPS_OUTLINE GammaTailSlopes<V> log_shape_slope_partials(V a, V x) {
  const GammaPoint<V> point = gamma_point(a, x);
  const auto [y, by_shape, by_log_x] = dual_quantile_slope<true>(point);
  return {by_shape / y - digamma_less_log_of(a, point.log_x),
          (by_log_x / y + (a - select(point.regions().series, 0, 1))) / x - 1};
}

}  // namespace gradops::math
