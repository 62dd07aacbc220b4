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

// Two small shapes leave the distribution function nearly flat, at the share b / (a + b). The lower tail is that
// times exp(a u), within a (a + b) of the exponent, and the upper tail likewise. So a quantile magnifies the error of
// log(p / share) by 1 / a, and under 2^-12 the wide logarithms' spare bits no longer cover that. The logarithm of
// a share within an ulp of 1 has none: the error is half an ulp over the larger shape, which is 8 ulps at 2^-4.
template <class V> GRADOPS_INLINE typename V::Mask are_flat(V a, V b) {
  return max(a, b) < select(min(a, b) < V::epsilon / 16, 0x1p-4, 0x1p-12);
}

template <class V> struct FlatOdds {
  TailLogs<V> logs;          // of p and 1 - p over their shares
  typename V::Mask is_near;  // p is near the share. Otherwise `logs` is unset, and plain logarithms are as good
  Wide<V> u;                 // within a + b, where a u and b u are small
};

template <class V> GRADOPS_INLINE Wide<V> wide_quotient(Wide<V> x, Wide<V> y) {
  const V high = x.high / y.high;
  return {high, fma(-high, y.low, fma(-high, y.high, x.high) + x.low) / y.high};
}

// For |r| < 1/2.
template <class V> GRADOPS_OUTLINE Wide<V> wide_log1p(Wide<V> r) {
  const Wide<V> half = r * V(0.5);
  return r + -gamma_exponent_near(V(1), half, half + Wide<V>{1, 0});
}

template <class V> GRADOPS_OUTLINE FlatOdds<V> flat_odds(V a, V b, V p) {
  const V lift = V::bias / 2 - split(max(a, b)).exponent;  // keeps the products' low parts normal
  const V first = scale_far(a, lift), second = scale_far(b, lift);
  const auto is_low = p < 0.5;
  const V small = min(p, 1 - p), own = select(is_low, second, first), other = select(is_low, first, second);
  const Wide<V> lead = exact_lead(own, exact_product(own, small), exact_product(other, small));
  const Wide<V> excess = choose(is_low, -lead, lead);  // p (a + b) - b
  const Wide<V> lower = wide_quotient<V>(excess, {second, 0}), upper = wide_quotient<V>(-excess, {first, 0});
  // u is log1p(r) over a shape. Both may be subnormal, so the series' first term comes from `excess`.
  const V r = min(lower.high, upper.high);
  const Wide<V> linear =
      clamp_size(wide_quotient(excess, exact_product(max(first, second), min(a, b))), kFarExpLimit<V>);
  return {{wide_log1p(lower), wide_log1p(upper)},
          abs(excess.high) < 0.5 * min(first, second),
          exact_sum(linear.high, fma(linear.high * r, fma(r, 1.0 / 3, -0.5), linear.low))};
}

// For positive finite shapes, and a p between 0 and 1.
template <class V> GRADOPS_OUTLINE Quantile<V> beta_quantile(V a, V b, V p, typename V::Mask wanted) {
  // The lower tail is in proportion to a tiny b, within b / a, which moves u by b / a^2. Raising b and p together keeps
  // the tail's digits. From p / b = 1 / kTinyShape on, x is 1. A tiny a needs nothing, as 1 - p cannot be tiny.
  constexpr double kLeast = kTinyShape<V> * kTinyShape<V>;
  V raise = 0;
  if (const auto raised = (b < kLeast) & (a >= V::epsilon); any(raised)) {
    raise = select(raised, split_normal(V(kLeast)).exponent - split(b).exponent, 0);
    b = select(raised, scale_far(b, raise), b), p = select(raised, min(V(kTinyShape<V>), scale_far(p, raise)), p);
  }
  const NormalOdds<V> normal(a, b, p);
  const auto exact = normal.is_exact();
  Far<V> guess = beta_odds_guess(a, b, p, normal);
  TailLogs<V> targets = tail_logs(p);
  auto is_flat = are_flat(a, b);
  const auto is_known = max(a, b) < V::epsilon;
  FlatOdds<V> flat{targets, is_flat, {0, 0}};
  if (any(is_flat)) {
    flat = flat_odds(a, b, p);
    is_flat = is_known | (is_flat & flat.is_near & (abs(flat.u.high) < kFarExpLimit<V>));
    guess = Far<V>::choose(is_flat, far_exp(flat.u), guess);
    targets = {choose(is_flat, flat.logs.lower, targets.lower), choose(is_flat, flat.logs.upper, targets.upper)};
  }
  const auto tail_at = [a, b, is_flat](Far<V> odds, typename V::Mask lanes) -> Tail<V> {
    BetaTail<V> tail = beta_tail<false>(a, b, BetaPoint(odds), lanes);
    tail.exponent = choose(is_flat, tail.log_over_share, tail.exponent);
    return tail;
  };
  Quantile<V> y = search_quantile(p, targets, Far<V>(Scaled<V>{guess.fraction, guess.exponent}),
                                  wanted & ~exact & ~is_known, tail_at);
  y.stretch.exponent = y.stretch.exponent + raise;
  if (any(is_known)) {
    const Far<V> density = Far(select(flat.u.high < 0, a, b)) * Far(select(flat.u.high < 0, p, 1 - p));
    y.stretch = Far<V>::choose(is_known, 1 / density, y.stretch);
  }
  if (!any(exact)) return y;
  return {Far<V>::choose(exact, normal.odds(), y.point), Far<V>::choose(exact, normal.stretch(p), y.stretch)};
}

// by_argument is the partial in p.
template <class V>
GRADOPS_OUTLINE BetaSlopes<V> beta_quantile_slopes(V a, V b, V p, Quantile<V> found, typename V::Mask wanted) {
  const NormalOdds<V> normal(a, b, p);
  const auto exact = normal.is_exact();
  const FarBetaTail<V> tail = far_beta_tail<true>(a, b, BetaPoint(found.point), wanted & ~exact);
  const Far<V> rate = Far<V>::choose(tail.is_lower, -tail.rate, tail.rate);
  return {Far<V>::choose(exact, normal.by_shape(a, 1), tail.by_a / rate),
          Far<V>::choose(exact, normal.by_shape(b, -1), tail.by_b / rate), found.stretch};
}

}  // namespace gradops::math
