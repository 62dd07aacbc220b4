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

template <class V> GRADOPS_INLINE V whole_power(V base, int n) {
  V result = 1;
  for (; n > 0; n /= 2, base = base * base) {
    if (n % 2 == 1) result = result * base;
  }
  return result;
}

// n! times the sum of (x + k)^-(n + 1) over k >= 0, for x >= 0, by the Euler-Maclaurin formula. With
// rho = n / (x + terms), the error is near exp(-rho terms) (rho / 2 pi)^(2 corrections): under an ulp for any n.
template <class V> GRADOPS_OUTLINE V hurwitz_sum(V x, int n) {
  constexpr int terms = V::is_single ? 6 : 12, corrections = V::is_single ? 4 : 8;
  x = min(V(V::huge), x);
  const V end = 1 / (x + terms);
  V series = 0;
  for (int k = corrections; k > 0; --k) {
    series = fma(series, (n + 2.0 * k) * (n + 2.0 * k + 1) * end * end, bernoulli_over_factorial(k));
  }
  V sum = whole_power(x / (x + terms), n) * fma(end, fma((n + 1) * end, series, 0.5), 1.0 / n);
  for (int k = terms - 1; k > 0; --k) sum = sum + whole_power(x / (x + k), n) / (x + k);
  sum = sum + 1 / x;
  for (int k = 1; k <= n; ++k) sum = sum * (k / x);  // n! / x^n, of which either part may overflow
  return sum;
}

template <class V> GRADOPS_OUTLINE V polygamma(V x, int n) {
  if (n == 0) return digamma(x);
  if (n == 1) return trigamma(x);
  const double parity = n % 2 == 1 ? 1 : -1;
  const auto negative = x < 0;
  if (!any(negative)) return parity * hurwitz_sum(abs(x), n);
  // The terms with x + k < 0 are those from the pole above x downwards, less those from 1 - x on.
  const V to_pole_below = x - floor(x), to_pole_above = select(to_pole_below == 0, 1, -floor(-x) - x);
  const V upwards = parity * hurwitz_sum(select(negative, to_pole_below, abs(x)), n);
  const V downwards = hurwitz_sum(to_pole_above, n);
  // If the two overflow with opposite signs, the nearer pole wins.
  const V nearer = select(to_pole_below == to_pole_above, 0, select(to_pole_below < to_pole_above, upwards, downwards));
  const V poles = select((upwards == -downwards) & (downwards == kInfinity), nearer, upwards + downwards);
  return select(negative, select(is_finite(poles), poles - hurwitz_sum(1 - x, n), poles), upwards);
}

}  // namespace gradops::math
