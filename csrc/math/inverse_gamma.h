// The quantiles of the Gamma(a, 1) distribution. For a large a, those near a are a polynomial in the normal quantile
// (Temme 1992). The others are found by search_quantile.
#pragma once

#include "normal.h"
#include "quantile_search.h"

namespace gradops::math {

// For an x that the polynomials of incomplete_gamma_fitted.h do not serve.
template <class V> GRADOPS_OUTLINE Tail<V> gamma_tail_at(V a, Far<V> point, typename V::Mask wanted) {
  const V x = point.value();
  const auto is_lower = x < a + 0.875, small_shape = is_lower & (a < 1);  // as in gamma_tails
  Tail<V> tail{is_lower, {0, 0}, 1, 0, a - x, -x, -x};
  if (any(wanted & ~small_shape)) {
    GammaRegions<V> regions(a, x, 0);
    regions.series = wanted & is_lower & ~small_shape, regions.fraction = wanted & ~is_lower;
    const auto [series, fraction] = gamma_expansions(regions, a, x, V::is_single ? 26 : 108);
    const Peak<V> top = peak(a);
    tail.rate = select(is_lower, a / series.value, x + fraction.value);
    tail.exponent =
        Wide<V>{top.exponent, 0} + -deviance<V>(a, exact_sum(x, -a), {point.fraction, 0}, point.exponent).size;
    tail.factor = select(small_shape, 1, top.factor * a / tail.rate);
  }
  if (any(wanted & small_shape)) {  // an error in log P grows by 1 / a, so each term has a as a factor
    const V sum = a * alternating_gamma_series(a, x);
    const Wide<V> power = log_wide<V>({point.fraction, point.exponent}) * a;
    tail.exponent = choose(small_shape, power + Wide<V>{log1p(sum) - lgamma_near_two(a), 0}, tail.exponent);
    tail.rate = select(small_shape, a * exp(-x) / (1 + sum), tail.rate);
  }
  return tail;
}

// Within some 10%: the first terms of the series for a small x and for a large one, and between them Wilson and
// Hilferty (1931).
template <class V> GRADOPS_INLINE Far<V> gamma_quantile_guess(V a, V p, V z) {
  const V log_a = log(a), log_factorial = select(a < 1, lgamma_near_two(a), lgamma_positive(a) + log_a);
  const Far<V> least = far_exp((log(p) + log_factorial) / a);
  const V share = least.value() / (a + 1), root = fma(z, sqrt(1 / (9 * a)), 1 - 1 / (9 * a));
  const auto is_small = share < select(a < 1, 0.4, 0.2);
  V x = select(a < 1, 1, max(least.value(), a * root * root * root));
  if (const auto is_large = ~is_small & ((a < 1) | (x > 3 * a)); any(is_large)) {
    const V fall = log_a - log_factorial - log(1 - p);  // x - a log(x) + log(x + 1 - a)
    const V start = select(a < 1, max(V(0.7), fall), x), lifted = start + 1 - a;
    const V miss = fma(-a, log(start), start) + log(lifted) - fall;
    x = select(is_large, max(V(0.6), start - miss / (1 - a / start + 1 / lifted)), x);
  }
  return Far<V>::choose(is_small, least / Far(1 - share), Far(x));
}

// For a positive finite a, and a p between 0 and 1. The point is x.
template <class V> GRADOPS_OUTLINE Quantile<V> gamma_quantile(V a, V p) {
  const V z = ndtri(p), root = sqrt(a), t = fma(z / root, 0.4, -0.1);
  const auto uniform = (a >= fitted::kLargeShape<V>)&(abs(t) <= 0.5);
  const auto searching = ~uniform & (a > 0) & is_finite(a) & is_finite(z);
  Quantile<V> y{kNan, kNan};
  if (any(searching)) {
    const Far<V> guess = gamma_quantile_guess(a, p, z);
    y = search_quantile(p, tail_logs(p), Far<V>(Scaled<V>{guess.fraction, guess.exponent}), searching,
                        [a](Far<V> x, typename V::Mask wanted) { return gamma_tail_at(a, x, wanted); });
  }
  if (!any(uniform)) return y;
  const V ratio = fitted::quantile_ratio(t, 1 / a);
  const Far<V> stretch = Far(fitted::quantile_stretch(t, 1 / a) / (ratio * root)) * far_ndtri_slope(p);
  return {Far<V>::choose(uniform, Far(a * ratio), y.point), Far<V>::choose(uniform, stretch, y.stretch)};
}

}  // namespace gradops::math
