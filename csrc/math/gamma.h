// The gamma function, its logarithm, and the digamma function. Each takes a polynomial on [1, 3], one step of the
// recurrence below 1, Stirling's series above 3, and the reflection formula below 0.
#pragma once

#include "exp.h"
#include "log.h"
#include "trig.h"

namespace gradops::math {

// log gamma(y) on [1, 3], for y = x, or y = x + 1 where x < 1. The zeros at 1 and 2 are exact factors.
template <class V> GRADOPS_INLINE V lgamma_near_two(V x) {
  const auto below_one = x < 1;
  const V from_one = select(below_one, x, x - 1), from_two = x - select(below_one, 1, 2);
  return from_one * from_two * fitted::lgamma_near_two(from_two);
}

// log gamma(x) less Stirling's formula, for u = 1 / x <= 1/3.
template <class V> GRADOPS_INLINE V stirling_error(V u) { return u * fitted::stirling_tail(u * u); }

// log gamma(x) - (x - 1/2) (log x - 1) for x >= 3.
template <class V> GRADOPS_INLINE V stirling_rest(V x) { return stirling_error(1 / x) + (kHalfLogTwoPi - 0.5); }

template <class V> GRADOPS_INLINE V lgamma_positive(V x) {
  const V log_x = log(x);
  return select(x < 3, lgamma_near_two(x) + select(x < 1, -log_x, 0), fma(x - 0.5, log_x - 1, stirling_rest(x)));
}

// `mirrored` is log gamma(-x).
template <class V> GRADOPS_OUTLINE V lgamma_negative(V x, V mirrored) {
  const auto pole = is_whole(x), between_zeros = (x > -2.9) & (x < -2.2);
  const V sine = select(pole, 1, abs(sin_pi(x)) * (1 / kPi));
  const V reflected = select(pole, kInfinity, -log(sine) - log(abs(x)) - mirrored);
  if (!any(between_zeros)) return reflected;
  // Between the close zeros at -2.457 and -2.748 the reflection cancels, but 1 / |gamma| - 1 is small and smooth.
  return select(between_zeros, -log1p_moderate(fitted::inverse_gamma_excess(x + 2.625)), reflected);
}

template <class V> GRADOPS_INLINE V lgamma(V x) {
  const V y = lgamma_positive(abs(x));
  if (any(x < 0)) [[unlikely]]
    return select(x < 0, lgamma_negative(x, y), y);
  return y;
}

// digamma(y) on [1, 3], for y = x, or y = x + 1 where x < 1. The root is an exact factor.
template <class V> GRADOPS_INLINE V digamma_near_two(V x) {
  const auto below_one = x < 1;
  const Wide<V> root = wide_constant<V>(kDigammaRoot, kDigammaRootRest);
  const V from_root = (x - select(below_one, root.high - 1, root.high)) - root.low;
  return from_root * fitted::digamma_near_two(x - select(below_one, 1, 2));
}

// digamma(x) - log(x), for u = 1 / x <= 1/3.
template <class V> GRADOPS_INLINE V digamma_less_log(V u) { return u * fma(u, fitted::digamma_tail(u * u), -0.5); }

template <class V> GRADOPS_INLINE V digamma_positive(V x) {
  const V u = 1 / x;
  return select(x < 3, digamma_near_two(x) - select(x < 1, u, 0), digamma_less_log(u) + log(x));
}

template <class V> GRADOPS_OUTLINE V pi_cot_pi(V x) { return select(is_whole(x), kNan, kPi * cos_pi(x) / sin_pi(x)); }

template <class V> GRADOPS_INLINE V digamma(V x) {
  const auto negative = x < 0;
  const V y = digamma_positive(select(negative, 1 - x, x));
  if (any(negative)) [[unlikely]]
    return select(negative, y - pi_cot_pi(x), y);
  return y;
}

// gamma(x), to be scaled with scale_far.
template <class V> GRADOPS_INLINE Scaled<V> gamma_scaled(V x) {
  const V a = min(V(by_type<V>(70, 330)), abs(x));  // beyond, no factor brings the result back into range
  const Wide<V> log_less_1 = log_wide(split_normal(max(V(3), a))) + Wide<V>{-1, 0};
  const Wide<V> stirling = log_less_1 * (a - 0.5) + Wide<V>{stirling_rest(a), 0};
  const auto near = a < 3, below_one = a < 1, negative = x < 0;
  const auto [shifted, exponent] =
      exp_scaled(Wide<V>{select(near, lgamma_near_two(a), stirling.high), select(near, 0, stirling.low)});
  const V fraction = shifted / select(below_one, x, 1);
  if (!any(negative)) [[likely]]
    return {fraction, exponent};
  const V reflected = kPi / (sin_pi(x) * shifted * select(below_one, 1, a));  // pi / (sin(pi x) gamma(1 - x))
  return {select(negative, select(is_whole(x), kNan, reflected), fraction), select(negative, -exponent, exponent)};
}

template <class V> GRADOPS_INLINE V gamma(V x) {
  const auto [fraction, exponent] = gamma_scaled(x);
  const V y = scale_far(fraction, exponent);
  return select(is_whole(x), round(y), y);  // makes the smaller factorials exact
}

}  // namespace gradops::math
