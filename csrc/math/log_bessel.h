// log I_v(x) and its first two derivatives in x. Debye's series applies where h = hypot(v, x) is large, through either
// v or x. Elsewhere the value comes from the power series, and the derivatives from a continued fraction.
#pragma once

#include "bessel_fitted.h"
#include "gamma.h"
#include "plane.h"

namespace gradops::math {

template <class V> struct DebyePoint {
  V h, w, q;
  typename V::Mask serves;

  GRADOPS_INLINE DebyePoint(V v, V x)
      : h(length<V>({v, x})), w(1 / h), q(v * w * (v * w)), serves(h >= fitted::kDebyeStart<V>) {}
};

// The sum of (x^2 / 4)^k / (k! (v + 1) ... (v + k)) over k >= 1. Its terms peak at k = x / 2, and are under an ulp
// after 20 or 48.
template <class V> GRADOPS_INLINE V bessel_series(V v, V x) {
  const V z = 0.25 * x * x;
  V sum = 0;
  GRADOPS_NO_UNROLL
  for (int k = V::is_single ? 20 : 48; k > 0; --k) {
    const V ratio = z * (1 / (k * (v.uniform() + k)));
    sum = fma(ratio, sum, ratio);
  }
  return sum;
}

// Both methods give lead + v log(x / divisor) + a small rest. The first two cancel where I is near 1, and so are wide.
// `v_rest` is the rounding error of v.
template <class V> GRADOPS_INLINE V log_iv(V x, V v, V v_rest) {
  const DebyePoint<V> at(v, x);
  const Unit<V> unit({v, x});
  const Point<V> measured = unit.measure({v, x});
  const V h = at.h * unit.inverse;
  const Wide<V> excess =
      exact_product(measured.x, measured.x) + exact_product(measured.y, measured.y) + -exact_product(h, h);
  const V h_low = (excess.high + excess.low) / (2 * h);
  Wide<V> lead{at.h, h_low * unit.size}, divisor = exact_ordered_sum(h, measured.x) + Wide<V>{0, h_low};
  V rest = 0, size = unit.size;
  if (any(at.serves)) rest = fma(log(at.h), -0.5, fitted::debye_value(at.q, at.w) - kHalfLogTwoPi);
  if (!all(at.serves)) {  // from 3 on, log gamma(v + 1) is Stirling's formula, whose large terms join the lead
    const bool is_large = v.uniform() >= 3;
    const V log_gamma = is_large ? fma(log(v), 0.5, kHalfLogTwoPi + stirling_error(1 / v))
                                 : lgamma_near_two(v) + (v.uniform() < 1 ? 0 : log(v));
    lead = choose(at.serves, lead, {is_large ? v : 0, 0});
    divisor = choose(at.serves, divisor, {2 * (is_large ? v : 1), 0});
    size = select(at.serves, size, 1);
    rest = select(at.serves, rest, log1p(bessel_series(v, x)) - log_gamma);
  }
  const Far<V> scaled = Far(x) / Far(size);
  const Wide<V> log_ratio = log_of_quotient<V>({scaled.fraction, 0}, divisor, scaled.exponent);
  const Wide<V> sum = lead + log_ratio * v;
  const V y = select(is_finite(sum.high), sum.high + fma(v_rest, log_ratio.high, sum.low + rest), sum.high);
  return select((x > 0) & is_finite(x), y, select((x == 0) & (v == 0), 0, log_at_edge(x)));
}

template <class V> struct LogBesselSlopes {
  V first, second;
};

// The fraction is I(v + 1) / I(v) = x r(0), with r(k) = 1 / (2 (v + k + 1) + x^2 r(k + 1)). Its error after k steps is
// exp(-k^2 / x). The second derivative follows it step by step: the differential equation would cancel by x^2.
template <class V> GRADOPS_INLINE LogBesselSlopes<V> log_iv_slopes(V x, V v) {
  const DebyePoint<V> at(v, min(V(V::huge), x));
  LogBesselSlopes<V> y{0, 0};
  if (any(at.serves)) {
    const V cosine = x * at.w, steepness = v / x;
    y.first = fma(cosine * at.w, fitted::debye_slope(at.q, at.w) - 0.5, at.h / x);
    y.second = fma(at.w, fitted::debye_curvature(at.q, at.w) + (0.5 - at.q), -steepness * steepness) * at.w;
  }
  if (!all(at.serves)) {
    const V z = x * x;
    V ratio = 0, slope = 0;
    GRADOPS_NO_UNROLL
    for (int k = V::is_single ? 18 : 42; k > 0; --k) {
      ratio = 1 / fma(z, ratio, 2 * (v + k));
      slope = ratio * ratio * fma(-z, slope, 2 * (v + k));
    }
    const V divisor = select(v == 0, 1, x), pole = v / divisor;
    y = {select(at.serves, y.first, fma(x, ratio, pole)), select(at.serves, y.second, slope - pole / divisor)};
  }
  return {select(x == kInfinity, 1, select(x >= 0, abs(y.first), kNan)),
          select(x == kInfinity, 0, select(x >= 0, y.second, kNan))};
}

}  // namespace gradops::math
