// The quantiles of the Beta distribution, as their odds x / (1 - x), and the partials of the odds' logarithm u.
#pragma once

#include "incomplete_beta.h"
#include "normal.h"
#include "quantile_search.h"

namespace gradops::math {

// u is nearly normal: its quantile by the Cornish-Fisher expansion, with the term for the skew.
template <class V> struct NormalOdds {
  V a, b, z, spread, skew;

  GRADOPS_INLINE NormalOdds(V a, V b, V p)
      : a(a), b(b), z(ndtri(p)), spread(sqrt(1 / a + 1 / b)), skew((1 / b - 1 / a) * (1.0 / 6)) {}

  // The terms that are left out change a partial by z^2 / 72 min(a, b). A search cannot resolve such a narrow peak.
  GRADOPS_INLINE typename V::Mask is_exact() const { return min(a, b) > 256 / V::epsilon; }
  GRADOPS_INLINE Far<V> odds() const { return Far(a) / Far(b) * far_exp(fma(z, spread, skew * fma(z, z, 2))); }
  GRADOPS_INLINE Far<V> stretch(V p) const { return Far(fma(2 * z, skew, spread)) * far_ndtri_slope(p); }
  // The partial in a for sign = 1, and in b for -1.
  GRADOPS_INLINE Far<V> by_shape(V shape, double sign) const {
    return Far(sign - 0.5 * z / (shape * spread)) / Far(shape);
  }
};

// From the first term of a tail's series, x^a / (a B) or y^b / (b B), unless both shapes make the peak nearly normal.
template <class V> GRADOPS_INLINE Far<V> beta_odds_guess(V a, V b, V p, const NormalOdds<V>& normal) {
  const V log_beta = lbeta(a, b), middle = (a + 1) / (b + 1);
  const auto log_odds = [](V log_x) { return select(log_x < 0, log_x - log(-expm1(log_x)), kInfinity); };
  const V lower = log_odds((log(p) + log(a) + log_beta) / a), upper = -log_odds((log1p(-p) + log(b) + log_beta) / b);
  const V centre = log(middle), below = centre - lower, above = upper - centre;
  const Far<V> by_series = far_exp(select(max(below, above) > 0, select(below > above, lower, upper), centre));
  const V least = min(a, b);
  return Far<V>::choose((least >= 1) & (normal.z * normal.z < 4 * least), normal.odds(), by_series);
}

// For positive finite shapes, and a p between 0 and 1.
template <class V> GRADOPS_OUTLINE Quantile<V> beta_quantile(V a, V b, V p, typename V::Mask wanted) {
  const NormalOdds<V> normal(a, b, p);
  const auto exact = normal.is_exact();
  const Far<V> guess = beta_odds_guess(a, b, p, normal);
  const Quantile<V> y = search_quantile(p, Far<V>(Scaled<V>{guess.fraction, guess.exponent}), wanted & ~exact,
                                        [a, b](Far<V> odds, typename V::Mask lanes) -> Tail<V> {
                                          return beta_tail<false>(a, b, BetaPoint(odds), lanes);
                                        });
  if (!any(exact)) return y;
  return {Far<V>::choose(exact, normal.odds(), y.point), Far<V>::choose(exact, normal.stretch(p), y.stretch)};
}

// The last is in p.
template <class V>
GRADOPS_OUTLINE BetaSlopes<V> beta_quantile_slopes(V a, V b, V p, Quantile<V> found, typename V::Mask wanted) {
  const NormalOdds<V> normal(a, b, p);
  const auto exact = normal.is_exact();
  const BetaTail<V> tail = beta_tail<true>(a, b, BetaPoint(found.point), wanted & ~exact);
  const Far<V> rate = select(tail.is_lower, -tail.rate, tail.rate);
  return {Far<V>::choose(exact, normal.by_shape(a, 1), Far(tail.by_a) / rate),
          Far<V>::choose(exact, normal.by_shape(b, -1), Far(tail.by_b) / rate), found.stretch};
}

}  // namespace gradops::math
