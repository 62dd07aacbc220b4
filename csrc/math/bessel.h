// The Bessel functions J0, J1, I0 and I1, and their derivatives. tools/fit_bessel.py fits the polynomials.
#pragma once

#include "bessel_fitted.h"
#include "exp.h"
#include "trig.h"

namespace gradops::math {

// J1' has fits of its own, and so costs no more than a value.
enum class Wave { kJ0, kJ1, kJ1Slope };

// For a >= kWavesStart: a height times cos(a - pi / 4 + lead), a quarter turn later for J1.
template <Wave kWave, class V> GRADOPS_INLINE V bessel_wave(V a) {
  using enum Wave;
  const V end = min(V(V::huge), a), u = 1 / a, x = fma(2 * fitted::kWavesStart * fitted::kWavesStart * u, u, -1);
  const V height = kWave == kJ0   ? fitted::j0_height(x)
                   : kWave == kJ1 ? fitted::j1_height(x)
                                  : fitted::j1_slope_height(x);
  const V lead = kWave == kJ0 ? fitted::j0_phase(x) : kWave == kJ1 ? fitted::j1_phase(x) : fitted::j1_slope_phase(x);
  // pi / 4 is added or subtracted, whichever keeps the rest within pi / 4.
  const auto [quadrant, rest] = reduce_angle<false>(end);
  const V side = fma(lead, u, rest.high);
  const Wide<V> eighth = wide_constant<V>(kPi / 4, kPiRest / 4);
  const V turned = (rest.high - flip_sign(eighth.high, side)) + fma(lead, u, -flip_sign(eighth.low, side));
  const ReducedAngle<V> angle{quadrant - (side.bits() >> (V::width - 1)), {turned, 0}};
  return height / sqrt(a) * (kWave == kJ1 ? sin_of(angle) : cos_of(angle));
}

template <Wave kWave, class V> GRADOPS_INLINE V bessel_j(V x) {
  using enum Wave;
  const V a = abs(x), z = a * a;
  V y = kWave == kJ0   ? fma(z, fitted::j0_near(z), 1)
        : kWave == kJ1 ? a * fma(z, fitted::j1_near(z), 0.5)
                       : fma(z, fitted::j1_slope_near(z), 0.5);
  const auto far = a >= fitted::kWavesStart;
  if (any(far)) y = select(far, bessel_wave<kWave>(a), y);
  return kWave == kJ1 ? flip_sign(y, x) : y;
}

// I0 and I1 over exp(a), for a >= 0, and their slopes. Those have fits of their own, since the plain formulas cancel.
// Each is a polynomial times a power of w, which is normal for any finite a.
template <class V> struct ScaledBessel {
  V a, w, product, root;

  GRADOPS_INLINE explicit ScaledBessel(V x)
      : a(min(V(V::huge), abs(x))), w(4 / (abs(x) + 4)), product(a * w), root(sqrt(w)) {}

  // Under this a, the first term of the power series is the rounded result.
  GRADOPS_INLINE V at_zero(double first_term, V y) const { return select(a < V::epsilon / 8, first_term, y); }

  // The near fits take their argument from `product`, since rounding a + 4 loses the digits of a small a.
#define GRADOPS_FIT(name)                                                \
  GRADOPS_INLINE V name##_fit() const {                                  \
    const auto far = w < 0.25;                                           \
    const V y = fitted::name##_near(fma(product, -0.25, 0.4375));        \
    return any(far) ? select(far, fitted::name##_far(w - 0.125), y) : y; \
  }
  GRADOPS_FIT(i0e)
  GRADOPS_FIT(i1e)
  GRADOPS_FIT(i0e_slope)
  GRADOPS_FIT(i1e_slope)
#undef GRADOPS_FIT

  GRADOPS_INLINE V i0e() const { return at_zero(1, root * i0e_fit()); }
  GRADOPS_INLINE V i1e() const { return product * at_zero(0.5, root * i1e_fit()); }
  // I1' over exp(a): I0 - I1 / a, which loses a bit at most.
  GRADOPS_INLINE V scaled_i1_slope() const { return at_zero(0.5, root * fma(-w, i1e_fit(), i0e_fit())); }
  // These two lack a factor of w.
  GRADOPS_INLINE V i0e_slope_over_w() const { return at_zero(-1, root * i0e_slope_fit()); }
  GRADOPS_INLINE V i1e_slope_over_w() const {
    const Wide<V> peak = wide_constant<V>(fitted::kI1ePeak, fitted::kI1ePeakRest);
    return at_zero(0.5, ((peak.high - a) + peak.low) * w * root * i1e_slope_fit());
  }
};

// Beyond this, exp(|x|) / sqrt(2 pi |x|) has overflowed.
template <class V> GRADOPS_INLINE V bessel_growth_argument(V x) { return min(V(kExpLimit<V>), abs(x)); }

// The n-th derivative at 0 of I0 (sign = 1) or J0 (sign = -1), for an even n: the product of sign (k - 1) / k.
GRADOPS_INLINE double bessel_derivative_at_zero(int n, double sign) {
  double y = 1;
  for (int k = 2; k <= n; k += 2) y *= sign * (k - 1) / k;
  return y;
}

// The n-th derivative of I0 over exp(|x|) for sign = 1, and of J0 for sign = -1. For n >= 2.
// x y(k + 2) = sign (x y(k) + k y(k - 1)) - (k + 1) y(k + 1) magnifies errors by k / x a step, and the power series
// cancels by exp(x) for J0. They are equally good near x = n / e.
template <class V> GRADOPS_OUTLINE V bessel_derivative(V x, int n, double sign) {
  const V a = abs(x), u = 1 / a;
  const auto near = a < (n < 5 ? 2 : 0.4 * n);
  V y = 0;
  if (!all(near)) {
    V before = 0, lower = sign > 0 ? ScaledBessel(a).i0e() : bessel_j<Wave::kJ0>(a);
    y = sign > 0 ? ScaledBessel(a).i1e() : -bessel_j<Wave::kJ1>(a);
    GRADOPS_NO_UNROLL
    for (int k = 0; k < n - 1; ++k) {
      const V next = fma(fma(before, sign * k, -(k + 1) * y), u, sign * lower);
      before = lower, lower = y, y = next;
    }
  }
  if (any(near)) {
    const int odd = n % 2;
    V series = 1;
    GRADOPS_NO_UNROLL
    for (int m = (V::is_single ? 16 : 26) + n / 2 * 2 + odd; m > odd; m -= 2)
      series = fma(series * (a * a), sign * (n + m - 1) / (double(n + m) * m * (m - 1)), 1);
    const double first = bessel_derivative_at_zero(n + odd, sign);
    y = select(near, first * series * (odd ? a : 1) * (sign > 0 ? exp(-a) : 1), y);
  }
  return n % 2 ? flip_sign(y, x) : y;
}

// The n-th derivative of i0e, or of i1e = i0e + i0e', at an a >= 0. The ratios r(k) = -y(k + 1) / y(k) of i0e's
// derivatives satisfy r(k) = (k + 1/2) / (a + (k + 1) / 2 - a r(k + 1) / 2). Going down, each step shrinks an error by
// k / 2 a or its inverse, whichever is under 1. That is slowest for an a near 4 in float and near 10 in double.
template <class V> GRADOPS_OUTLINE V scaled_bessel_derivative(V x, int n, int order) {
  const ScaledBessel<V> at(x);
  V ratio = 0, product = at.i0e();
  GRADOPS_NO_UNROLL
  for (int k = (V::is_single ? 24 : 52) + 3 * n; k >= 0; --k) {
    ratio = (k + 0.5) / fma(at.a, fma(ratio, -0.5, 1), 0.5 * (k + 1));
    if (k < n + order) product = product * (k == n ? 1 - ratio : -ratio);
  }
  return product;
}

}  // namespace gradops::math
