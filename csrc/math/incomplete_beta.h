// The regularised incomplete beta function and its partials. Of its two tails, the one beside x is computed directly.
#pragma once

#include "beta.h"
#include "beta_expansions.h"
#include "tail.h"

namespace gradops::math {

// An x between 0 and 1, as the smaller of x and y = 1 - x. That has all its digits, and an exponent of any size.
template <class V> struct BetaPoint {
  Far<V> small;
  typename V::Mask is_x;

  GRADOPS_INLINE explicit BetaPoint(V x) : small(min(x, 1 - x)), is_x(x < 0.5) {}
  // From x / y.
  GRADOPS_INLINE explicit BetaPoint(Far<V> odds) : small(odds), is_x(odds.value() < 1) {
    const Far<V> share = Far<V>::choose(is_x, odds, 1) / (1 + odds);
    small = Scaled<V>{share.fraction, share.exponent};
  }

  GRADOPS_INLINE V x() const { return select(is_x, small.value(), 1 - small.value()); }
  GRADOPS_INLINE Far<V> x_times_y() const { return small * Far(1 - small.value()); }
};

template <class V> struct BetaTail : Tail<V> {
  V by_a, by_b;  // the partials of the tail's logarithm
};

// digamma(z) - log(z).
template <class V> GRADOPS_OUTLINE V digamma_excess(V z) {
  const V u = 1 / z;
  if (all(z >= 3)) return digamma_less_log(u);
  return select(z >= 3, digamma_less_log(u), digamma_near_two(z) - select(z < 1, u, 0) - log(z));
}

// `parts` are those of the high part.
template <class V> GRADOPS_INLINE Wide<V> fraction_of(Wide<V> x, Scaled<V> parts) {
  return {parts.fraction, parts.fraction * (x.low / x.high)};
}

// The deviance of the shape a from n times the coordinate that belongs to it, which is `fraction` 2^exponent.
template <class V> GRADOPS_INLINE Deviance<V> beta_deviance(V a, Wide<V> gap, Wide<V> n, Wide<V> fraction, V exponent) {
  const Scaled<V> total = split(n.high);
  return deviance(a, gap, fraction * fraction_of(n, total), exponent + total.exponent);
}

template <bool kWithSlopes, class V>
GRADOPS_OUTLINE BetaTail<V> beta_tail(V first, V second, BetaPoint<V> point, typename V::Mask wanted) {
  using N = std::conditional_t<kWithSlopes, Dual<V>, V>;
  // Shapes whose sum would overflow give a step function, and so do these.
  const V shrink = select(0.5 * first + 0.5 * second > V::huge / 2, 0.5, 1);
  first = first * shrink, second = second * shrink;
  const Wide<V> n = exact_sum(first, second);
  const V small = point.small.value();
  const Wide<V> large = exact_ordered_sum(V(1), -small);
  const auto times_small = [&](V shape) {
    return exact_product(scale_far(shape, point.small.exponent + 1), 0.5 * point.small.fraction);
  };
  Wide<V> lead = Wide<V>{select(point.is_x, first, second), 0} + -times_small(first) + -times_small(second);
  lead = exact_sum(lead.high, lead.low);

  // From here on the shapes are turned so that the tail is a lower one.
  const auto is_own = lead.high + (large.high - small) > 0;
  const auto is_lower = (is_own & point.is_x) | (~is_own & ~point.is_x);
  lead = choose(is_own, lead, -lead);
  const V a = select(is_lower, first, second), b = select(is_lower, second, first);
  const BetaArguments<V> at{a, b, select(is_own, small, large.high), select(is_own, large.high, small), lead.high};
  const Wide<V> fraction{point.small.fraction, 0}, x_fraction = choose(is_own, fraction, large);
  const V x_exponent = select(is_own, point.small.exponent, 0);
  const V bend = -(times_small(first).high + times_small(second).high) * large.high;
  const V turn = select(is_lower, 1, -1);
  BetaTail<V> tail{{is_lower, {0, 0}, 1, 0, turn * at.lead, bend, turn * bend * (at.y - at.x)}, 0, 0};

  // The fraction's slope in b would cancel by 1 / a, and so would the tail's complement.
  const auto small_shape = a < 0.5;
  const V excess = kWithSlopes ? digamma_excess(n.high) : 0;
  if (any(wanted & ~small_shape)) {
    const N rate = beta_rate<N>(at, wanted & ~small_shape);
    const Deviance<V> of_a = beta_deviance(a, -lead, n, x_fraction, x_exponent),
                      of_b =
                          beta_deviance(b, lead, n, choose(is_own, large, fraction), point.small.exponent - x_exponent);
    const Peak<V> top_a = peak(a), top_b = peak(b), top_n = peak(n.high);
    tail.rate = plain(rate);
    tail.exponent = Wide<V>{top_a.exponent + top_b.exponent - top_n.exponent, 0} + -(of_a.size + of_b.size);
    tail.factor = top_a.factor * a / (top_n.factor * n.high) * (top_b.factor * b) / tail.rate;
    if constexpr (kWithSlopes) {
      tail.by_a = of_a.log_ratio + (excess - digamma_excess(a)) - rate.first / rate.value;
      tail.by_b = of_b.log_ratio + (excess - digamma_excess(b)) - rate.second / rate.value;
    }
  }
  if (any(wanted & small_shape)) {  // for a < b, each term of the exponent has a as a factor
    const N sum = beta_series<N>(at, wanted & small_shape);
    const auto [base, rest] = log_rising_ratio(b, a);
    const Scaled<V> parts = split(base);
    const Wide<V> log_x = log_of_quotient<V>(x_fraction * parts.fraction, {1, 0}, x_exponent + parts.exponent);
    const Scaled<V> part = split(b), total = split(n.high);
    const Wide<V> log_share =
        log_of_quotient<V>({part.fraction, 0}, fraction_of(n, total), part.exponent - total.exponent);
    const V others = rest + (log1p(plain(sum)) - lgamma_near_two(a));
    const Wide<V> exponent = log_x * a + log_share + Wide<V>{others, 0};
    tail.exponent = choose(small_shape, exact_sum(exponent.high, exponent.low), tail.exponent);
    tail.factor = select(small_shape, 1, tail.factor);
    tail.rate = select(small_shape, a * exp(b * log1p(-at.x)) / (1 + plain(sum)), tail.rate);
    if constexpr (kWithSlopes) {
      const V by_a = log_x.high + log(n.high / base) + excess - digamma_near_two(a) + sum.first / (1 + sum.value);
      tail.by_a = select(small_shape, by_a, tail.by_a);
      tail.by_b = select(small_shape, digamma_difference(b, a) + sum.second / (1 + sum.value), tail.by_b);
    }
  }
  const V by_own = tail.by_a;
  tail.by_a = select(is_lower, by_own, tail.by_b), tail.by_b = select(is_lower, tail.by_b, by_own);
  return tail;
}

template <class V> GRADOPS_INLINE V lower_tail(const Tail<V>& tail) {
  return clamp(select(tail.is_lower, tail.size().value(), tail.complement()), 0, 1);
}

// The partials of the lower tail, or of a quantile's u.
template <class V> struct BetaSlopes {
  Far<V> by_a, by_b, by_argument;
};

// The last is in u = logit x.
template <class V> GRADOPS_INLINE BetaSlopes<V> beta_slopes(V a, V b, BetaPoint<V> point, typename V::Mask wanted) {
  const BetaTail<V> tail = beta_tail<true>(a, b, point, wanted);
  const Far<V> size = tail.size();
  const V turn = select(tail.is_lower, 1, -1);
  return {size * Far(turn * tail.by_a), size * Far(turn * tail.by_b), size * Far(tail.rate)};
}

}  // namespace gradops::math
