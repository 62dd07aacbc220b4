// The derivatives of the digamma function.
#pragma once

#include "gamma.h"

namespace gradops::math {

template <class V> GRADOPS_OUTLINE V pi_over_sin_pi(V x) { return kPi / sin_pi(x); }

// Two steps of the recurrence, then a series that is odd in 1 / (x + 3/2).
template <class V> GRADOPS_INLINE V trigamma(V x) {
  const auto negative = x < 0;
  const V a = select(negative, 1 - x, x), first = 1 / a, second = 1 / (a + 1), v = 1 / (a + 1.5), z = v * v;
  const V y = fma(first, first, fma(second, second, fma(z * v, fitted::trigamma_tail(z), v)));
  if (any(negative)) [[unlikely]] {
    const V pole = pi_over_sin_pi(x);
    return select(negative, fma(pole, pole, -y), y);
  }
  return y;
}

template <class N> GRADOPS_INLINE N whole_power(N base, int n, N one) {
  N result = one;
  for (; n > 0; n /= 2, base = base * base) {
    if (n % 2 == 1) result = result * base;
  }
  return result;
}

template <class V> GRADOPS_OUTLINE V power_by_logarithm(V x, int k, int n) { return exp(-n * log1p(k / x)); }

// (x / (x + k))^n. A power multiplies the rounding error of its base by n.
template <class V> GRADOPS_INLINE V power_of_ratio(V x, int k, int n) {
  return n <= 8 ? whole_power(x / (x + k), n, V(1)) : power_by_logarithm(x, k, n);
}

// n! / x^(n + 1), of which either part may overflow. The power of a fraction stays within 2^(n / 2).
template <class V> GRADOPS_INLINE Far<V> leading_hurwitz_term(V x, int n) {
  Wide<V> factorial{1, 0};
  int exponent = 0;
  for (int k = 2; k <= n; ++k) {
    const bool is_large = factorial.high.uniform() > 256;
    factorial = factorial * V(is_large ? k / 256.0 : k);
    exponent += is_large ? 8 : 0;
  }
  const Scaled<V> parts = split(x);
  const Wide<V> power = whole_power<Wide<V>>({parts.fraction, 0}, n + 1, {1, 0});
  return {select(x == 0, kInfinity, (factorial.high + factorial.low) / (power.high + power.low)),
          fma(parts.exponent, -(n + 1), exponent)};
}

// n! times the sum of (x + k)^-(n + 1) over k >= 0, for x >= 0, by the Euler-Maclaurin formula. With
// rho = n / (x + terms), the error is near exp(-rho terms) (rho / 2 pi)^(2 corrections): under an ulp for any n.
template <class V> GRADOPS_OUTLINE Far<V> hurwitz_sum(V x, int n) {
  constexpr int terms = V::is_single ? 6 : 12, corrections = V::is_single ? 4 : 8;
  x = min(V(V::huge), x);
  const V end = 1 / (x + terms);
  V series = 0;
  for (int k = corrections; k > 0; --k) {
    series = fma(series, (n + 2.0 * k) * (n + 2.0 * k + 1) * end * end, bernoulli_over_factorial(k));
  }
  V sum = power_of_ratio(x, terms, n) * x * fma(end, fma((n + 1) * end, series, 0.5), 1.0 / n);
  for (int k = terms - 1; k > 0; --k) sum = sum + power_of_ratio(x, k, n + 1);
  return leading_hurwitz_term(x, n) * Far<V>(sum + 1);
}

// For n >= 1.
template <class V> GRADOPS_OUTLINE Far<V> far_polygamma(V x, int n) {
  const auto negative = x < 0;
  const V to_pole_below = x - floor(x);
  const Far<V> sum = hurwitz_sum(select(negative, to_pole_below, abs(x)), n), upwards = n % 2 == 1 ? sum : -sum;
  if (!any(negative)) return upwards;
  // The terms with x + k < 0 are those from the pole above x downwards, less those from 1 - x on.
  const Far<V> downwards = hurwitz_sum(select(to_pole_below == 0, 1, -floor(-x) - x), n);
  return Far<V>::choose(negative, upwards + downwards + -hurwitz_sum(1 - x, n), upwards);
}

template <class V> GRADOPS_OUTLINE V polygamma(V x, int n) {
  return n == 0 ? digamma(x) : n == 1 ? trigamma(x) : far_polygamma(x, n).value();
}

}  // namespace gradops::math
