// The error function, its inverse, and the normal distribution's tail.
#pragma once

#include "exp.h"
#include "log.h"

namespace gradops::math {

// erf(a) = 1 - exp(log erfc(a)): one polynomial serves the whole range, up to where erf rounds to 1.
template <class V> GRADOPS_INLINE V erf(V x) {
  const V a = min(V(by_type<V>(4, 6)), abs(x));
  return copysign(expm1_moderate(-fma(a, fitted::log_erfc_tail(a), a)), x);
}

// exp(-rate a^2) for a positive power of two `rate`. The caller keeps the argument within about kExpLimit.
template <class V> GRADOPS_INLINE ScaledDown<V> gaussian(V a, double rate) {
  return exp_scaled_down(exact_product(-rate * a, a));
}

template <class V> GRADOPS_INLINE Scaled<V> gaussian_reciprocal(V a, double rate) {
  return exp_scaled(exact_product(rate * a, a));
}

// The normal distribution's tail over exp(-a^2 / 2), for finite a >= 0. The fit is in u = 1 / (a + 4).
template <class V> GRADOPS_INLINE V scaled_normal_tail_at(V u) { return u * fitted::scaled_normal_tail(fma(u, -8, 1)); }
template <class V> GRADOPS_INLINE V scaled_normal_tail(V a) { return scaled_normal_tail_at(1 / (a + 4)); }

// gelu'(-a) over exp(-a^2 / 2), up to where that underflows. The root is a factor, so nothing cancels near it.
template <class V> GRADOPS_INLINE V scaled_gelu_slope(V a) {
  const Wide<V> root = wide_constant<V>(kGeluTurn, kGeluTurnRest);
  return ((root.high - a) + root.low) * fitted::gelu_slope_ratio(1 - moderate_quotient(8, a + 4));
}

// erfinv(x) / x and erfinv'(x) (1 - x^2) are smooth in w = -log(1 - x^2) in the centre, and in sqrt(w) in the tails
// (Giles 2011, "Approximating the erfinv function"). The slope has its own fit: exp(y^2) would magnify y's error.
constexpr double kErfinvCentreEnd = 6.25;

template <class V> GRADOPS_INLINE V erfinv_ratio(V w) {
  const V ratio = fitted::erfinv_centre(w - kErfinvCentreEnd / 2);
  const auto tail = w > kErfinvCentreEnd;
  if (!any(tail)) [[likely]]
    return ratio;
  return select(tail, select(w == kInfinity, w, fitted::erfinv_tail(sqrt(w) - by_type<V>(3.25, 4.25))), ratio);
}

template <class V> GRADOPS_INLINE V erfinv_slope_ratio(V w) {
  const V ratio = fitted::erfinv_slope_centre(w - kErfinvCentreEnd / 2);
  const auto tail = w > kErfinvCentreEnd;
  if (!any(tail)) [[likely]]
    return ratio;
  return select(tail, select(w == kInfinity, 1, fitted::erfinv_slope_tail(sqrt(w) - by_type<V>(3.25, 4.25))), ratio);
}

template <class V> GRADOPS_INLINE V erfinv(V x) { return x * erfinv_ratio(-log(fma(-x, x, 1))); }

template <class V> GRADOPS_INLINE V erfinv_slope(V x) {
  const V gap = fma(-x, x, 1);
  return erfinv_slope_ratio(-log(gap)) / gap;
}

}  // namespace gradops::math
