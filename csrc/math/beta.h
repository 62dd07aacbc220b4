// The logarithm of the beta function and its partials. Large terms are cancelled analytically, before any rounding.
#pragma once

#include "gamma.h"

namespace gradops::math {

template <class V> GRADOPS_OUTLINE V lgamma_positive_outlined(V x) { return lgamma_positive(x); }

// For p <= q. Each log gamma of 3 or more is Stirling's formula plus its small error.
template <class V> GRADOPS_INLINE V lbeta_ordered(V p, V q) {
  const V ratio = p / q, log_q = log(q), growth = log1p_moderate(ratio);  // log(p + q) = log_q + growth
  const V errors = stirling_error(1 / q) - stirling_error(1 / (p + q));
  V y = 0;
  if (any(p >= 3)) {
    const V small_terms = fma(log_q, -0.5, kHalfLogTwoPi + (stirling_error(1 / p) + errors));
    y = fma(p - 0.5, log_outlined(ratio) - growth, fma(-q, growth, small_terms));
  }
  if (any(p < 3)) {
    V change = fma(-p, log_q + growth, fma(0.5 - q, growth, p) + errors);  // lgamma(q) - lgamma(p + q)
    if (any(q < 3)) change = select(q < 3, lgamma_positive_outlined(q) - lgamma_positive_outlined(p + q), change);
    y = select(p < 3, lgamma_positive_outlined(p) + change, y);
  }
  return y;
}

template <class V> GRADOPS_INLINE V lbeta(V a, V b) {
  const V p = min(a, b), q = max(a, b);
  const V y = select(p == 0, kInfinity, select(q == kInfinity, -kInfinity, lbeta_ordered(p, q)));
  return select((a >= 0) & (b >= 0), y, kNan);
}

// After so many steps of the recurrence, the first term of the asymptotic series that is left out, B(2k) / z^2k, is
// under an ulp.
template <class V> constexpr int kRecurrenceSteps = V::is_single ? 4 : 10;

// The polynomial P(w), the sum of B(2k) / (2k) w^k, and its divided difference between u^2 and v^2. kIntegrated divides
// each term by (2k - 1) w too, which makes it that of Stirling's series.
template <class V> struct BernoulliSeries {
  V at_v, divided;
};

template <bool kIntegrated, class V> GRADOPS_INLINE BernoulliSeries<V> bernoulli_series(V u, V v) {
  constexpr int terms = V::is_single ? 4 : 8;
  V at_v = 0, divided = 0;
  double factorial = 1;
  for (int k = 2; k < 2 * terms; ++k) factorial *= k;
  for (int k = terms; k > 0; factorial /= k > 1 ? (2.0 * k - 1) * (2.0 * k - 2) : 1, --k) {
    at_v = fma(at_v, v * v, bernoulli_over_factorial(k) * factorial / (kIntegrated ? 2 * k - 1 : 1));
    if (k > kIntegrated) divided = fma(divided, u * u, at_v);
  }
  return {at_v, divided};
}

// gamma(b + 1 + a) / gamma(b + 1) = base^a exp(rest), for a < 1, with a as a factor of every term of the rest.
template <class V> struct RisingRatio {
  V base, rest;
};

template <class V> GRADOPS_INLINE RisingRatio<V> log_rising_ratio(V b, V a) {
  constexpr int steps = kRecurrenceSteps<V>;
  const V z = b + steps, u = 1 / z, ratio = a * u, v = u / (1 + ratio), growth = log1p_moderate(ratio);
  const auto [at_v, divided] = bernoulli_series<true>(u, v);
  V product = 0;  // the product minus 1
  for (int k = 1; k < steps; ++k) product = fma(a / (b + k), 1 + product, product);
  const V leading = fma(a - 0.5, growth, a * select(ratio < V::epsilon, 0, growth / ratio - 1));
  return {z, fma(-ratio * v, fma(u * (u + v), divided, at_v), leading) - log1p_moderate(product)};
}

// digamma(a + b) - digamma(a), with b as a factor of every term.
template <class V> GRADOPS_INLINE V digamma_difference(V a, V b) {
  constexpr int steps = kRecurrenceSteps<V>;
  const V z = a + steps, u = 1 / z, ratio = b * u, v = u / (1 + ratio);
  const V divided = bernoulli_series<false>(u, v).divided;
  V sum = fma(ratio * v, fma(divided, u + v, 0.5), log1p(ratio));  // u - v = ratio v
  for (int k = steps - 1; k >= 0; --k) sum = sum + b / (a + k + b) / (a + k);
  return select((a >= 0) & (b >= 0), select(b == kInfinity, b, sum), kNan);
}

}  // namespace gradops::math
