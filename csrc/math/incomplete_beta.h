// The regularised incomplete beta function and its partials. The tail on x's side of the centre is computed directly.
#pragma once

#include "beta.h"
#include "beta_expansions.h"
#include "tail.h"

namespace gradops::math {

// An x in (0, 1), stored as the smaller of x and y = 1 - x, with full relative accuracy and an unbounded exponent.
template <class V> struct BetaPoint {
  Far<V> small;
  typename V::Mask is_x;

  GRADOPS_INLINE BetaPoint(Far<V> small, typename V::Mask is_x) : small(small), is_x(is_x) {}
  GRADOPS_INLINE explicit BetaPoint(V x) : small(min(x, 1 - x)), is_x(x < 0.5) {}
  // From x / y.
  GRADOPS_INLINE explicit BetaPoint(Far<V> odds) : small(odds), is_x(odds.value() < 1) {
    const Far<V> share = Far<V>::choose(is_x, odds, 1) / (1 + odds);
    small = Scaled<V>{share.fraction, share.exponent};
  }

  // From log(x / y), for |u| <= kFarExpLimit.
  GRADOPS_INLINE static BetaPoint at_logit(V u) {
    const Scaled<V> odds = exp_scaled(-abs(u));
    const Scaled<V> parts = split_normal(odds.fraction / (1 + scale_far(odds.fraction, odds.exponent)));
    return {{parts.fraction, parts.exponent + odds.exponent}, u < 0};
  }

  GRADOPS_INLINE V x() const { return select(is_x, small.value(), 1 - small.value()); }
  GRADOPS_INLINE Far<V> x_times_y() const { return small * Far(1 - small.value()); }
};

template <class V> struct BetaTail : Tail<V> {
  V by_a, by_b;  // the partials of the tail's logarithm
  // If the tail's own shape is small: log(tail / share), where share = the other shape / (a + b).
  Wide<V> log_over_share;
};

// digamma(z) - log(z).
template <class V> GRADOPS_OUTLINE V digamma_excess(V z) {
  const V u = 1 / z;
  if (all(z >= 3)) return digamma_less_log(u);
  return select(z >= 3, digamma_less_log(u), digamma_near_two(z) - select(z < 1, u, 0) - log(z));
}

// x's fraction as a Wide, given `parts` = split(x.high).
template <class V> GRADOPS_INLINE Wide<V> fraction_of(Wide<V> x, Scaled<V> parts) {
  return {parts.fraction, parts.fraction * (x.low / x.high)};
}

// The deviance of n c from the shape a, where c = `fraction` 2^exponent is that shape's coordinate (x or y).
template <class V> GRADOPS_INLINE Deviance<V> beta_deviance(V a, Wide<V> gap, Wide<V> n, Wide<V> fraction, V exponent) {
  const Scaled<V> total = split(n.high);
  return deviance(a, gap, fraction * fraction_of(n, total), exponent + total.exponent);
}

// log(n c / a) for that coordinate c, in the working precision. Near 1 the quotient has lost digits, so there this uses
// log1p(gap / a).
template <class V> GRADOPS_OUTLINE V beta_log_ratio(V a, V gap, V n, V fraction, V exponent) {
  const Scaled<V> total = split(n), shape = split(a), parts = split_normal(total.fraction * fraction / shape.fraction);
  const auto near = abs(gap) < 0.29 * a;  // the range of log1p_reduced
  return fma(select(near, 0, (total.exponent - shape.exponent) + (exponent + parts.exponent)), kLn2,
             log1p_reduced(select(near, gap / a, parts.fraction - 1)));
}

// a - a x - b x from the exact products, with a small relative error however far they cancel. The first difference is
// then exact, and the second is the accurate sum of Joldes, Muller and Popescu (2017).
template <class V> GRADOPS_OUTLINE Wide<V> exact_lead(V a, Wide<V> a_x, Wide<V> b_x) {
  Wide<V> rest = exact_sum(a, -b_x.high) + Wide<V>{-b_x.low, 0};
  rest = exact_sum(rest.high, rest.low);
  const Wide<V> high = exact_sum(rest.high, -a_x.high), low = exact_sum(rest.low, -a_x.low);
  const Wide<V> sum = exact_sum(high.high, high.low + low.high);
  return exact_sum(sum.high, sum.low + low.low);
}

// The shapes and the point, swapped by symmetry if needed, so that the directly computed tail is the lower one.
template <class V> struct BetaSide {
  typename V::Mask is_lower, is_own;  // is_own: at.x is the point's small coordinate
  BetaArguments<V> at;
  Wide<V> n, lead, large;
  V bend;
};

// If a + b overflows, both shapes are divided by 4. Their peak is Gaussian, so near it halving the lead preserves the
// tail. Far from it the tail is 0.
template <class V> GRADOPS_INLINE typename V::Mask sum_overflows(V a, V b) { return 0.5 * a + 0.5 * b > V::huge / 2; }

template <class V> GRADOPS_INLINE BetaSide<V> beta_side(V first, V second, BetaPoint<V> point) {
  const auto quartered = sum_overflows(first, second);
  const V shrink = select(quartered, 0.25, 1);
  first = first * shrink, second = second * shrink;
  const V small = point.small.value();
  const Wide<V> large = exact_ordered_sum(V(1), -small);
  const auto times_small = [&](V shape) GRADOPS_LAMBDA {
    return exact_product(scale_far(shape, point.small.exponent + 1), 0.5 * point.small.fraction);
  };
  const Wide<V> of_first = times_small(first), of_second = times_small(second);
  const V own = select(point.is_x, first, second);
  Wide<V> lead = Wide<V>{own, 0} + -of_first + -of_second;
  lead = exact_sum(lead.high, lead.low);
  // The lead's error is epsilon^2 times the smaller shape, and matters relative to that shape's square root.
  if (const auto narrow = min(first, second) > 1 / (64 * V::epsilon * V::epsilon); any(narrow)) {
    const Wide<V> exact =
        exact_lead(own, choose(point.is_x, of_first, of_second), choose(point.is_x, of_second, of_first));
    const auto is_near = quartered & (abs(exact.high) < V::epsilon * min(first, second));
    lead = choose(narrow, exact * select(is_near, 2, 1), lead);
  }
  const auto is_own = lead.high + (large.high - small) > 0;
  const auto is_lower = (is_own & point.is_x) | (~is_own & ~point.is_x);
  lead = choose(is_own, lead, -lead);
  const BetaArguments<V> at{select(is_lower, first, second), select(is_lower, second, first),
                            select(is_own, small, large.high), select(is_own, large.high, small), lead.high};
  return {is_lower, is_own, at, exact_sum(first, second), lead, large, -(of_first.high + of_second.high) * large.high};
}

// The series is used where the tail's own shape is below this. There the continued fraction's slope in b, and 1 - tail,
// would lose a factor of 1 / a to cancellation.
constexpr double kSmallBetaShape = 0.5;

// Without kWithSize, `exponent` and `factor` are left out.
template <bool kWithSlopes, bool kWithSize = true, class V>
GRADOPS_OUTLINE BetaTail<V> beta_tail(V first, V second, BetaPoint<V> point, typename V::Mask wanted) {
  using N = std::conditional_t<kWithSlopes, Dual<V>, V>;
  const auto [is_lower, is_own, at, n, lead, large, bend] = beta_side(first, second, point);
  const V a = at.a, b = at.b;
  const Wide<V> fraction{point.small.fraction, 0};
  const Wide<V> x_fraction = choose(is_own, fraction, large), y_fraction = choose(is_own, large, fraction);
  const V x_exponent = select(is_own, point.small.exponent, 0), y_exponent = point.small.exponent - x_exponent;
  const V turn = select(is_lower, 1, -1);
  BetaTail<V> tail{{is_lower, {0, 0}, 1, 0, turn * at.lead, bend, turn * bend * (at.y - at.x)}, 0, 0, {0, 0}};

  const auto small_shape = a < kSmallBetaShape;
  const V excess = kWithSlopes ? digamma_excess(n.high) : 0;
  if (any(wanted & ~small_shape)) {
    const N rate = beta_rate<N>(at, wanted & ~small_shape);
    tail.rate = plain(rate);
    if constexpr (kWithSize) {
      const Deviance<V> of_a = beta_deviance(a, -lead, n, x_fraction, x_exponent),
                        of_b = beta_deviance(b, lead, n, y_fraction, y_exponent);
      const Peak<V> top_a = peak(a), top_b = peak(b), top_n = peak(n.high);
      tail.exponent = Wide<V>{top_a.exponent + top_b.exponent - top_n.exponent, 0} + -(of_a.size + of_b.size);
      tail.factor = top_a.factor * a / (top_n.factor * n.high) * (top_b.factor * b) / tail.rate;
      tail.by_a = of_a.log_ratio, tail.by_b = of_b.log_ratio;
    } else {
      tail.by_a = beta_log_ratio(a, -at.lead, n.high, x_fraction.high, x_exponent);
      tail.by_b = beta_log_ratio(b, at.lead, n.high, y_fraction.high, y_exponent);
    }
    if constexpr (kWithSlopes) {
      tail.by_a = tail.by_a + (excess - digamma_excess(a)) - rate.first / rate.value;
      tail.by_b = tail.by_b + (excess - digamma_excess(b)) - rate.second / rate.value;
    }
  }
  if (any(wanted & small_shape)) {  // for a < b, each term of the exponent has a as a factor
    const N sum = beta_series<N>(at, wanted & small_shape);
    V log_n_x;
    if constexpr (kWithSize) {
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
      tail.log_over_share = log_x * a + Wide<V>{others, 0};
      log_n_x = kWithSlopes ? log_x.high + log(n.high / base) : 0;
    } else {
      log_n_x = beta_log_ratio<V>(1, kInfinity, n.high, x_fraction.high, x_exponent);
    }
    tail.rate = select(small_shape, a * exp(b * log1p(-at.x)) / (1 + plain(sum)), tail.rate);
    if constexpr (kWithSlopes) {
      const V by_a = log_n_x + excess - digamma_near_two(a) + sum.first / (1 + sum.value);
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

// Beyond these shapes the partials leave the range on the way, but follow powers of the shapes.
//   Under kTinyShape, a tail is b / (a + b) times a function that has lost its dependence on a tiny shape: that is
//   the shape times at most kFarExpLimit, under an ulp.
//   Over kHugeShape, b x is a Gamma variable. With a and b x under kGammaReach, a scaling that leaves b at kHugeShape
//   moves it by kGammaReach^1.5 / kHugeShape of its spread, under an ulp. Beyond, no partial is under sqrt(a) / b.
template <class V> constexpr double kTinyShape = by_type<V>(0x1p-40, 0x1p-80);
template <class V> constexpr double kHugeShape = by_type<V>(0x1p70, 0x1p500);
template <class V> constexpr double kGammaReach = by_type<V>(0x1p26, 0x1p250);

template <class V> GRADOPS_INLINE typename V::Mask are_extreme(V a, V b) {
  return (min(a, b) < kTinyShape<V>) | (max(a, b) > kHugeShape<V>);
}

// A tail, and the partials of its logarithm. `rate` is the magnitude of the partial in u = logit x.
template <class V> struct FarBetaTail {
  typename V::Mask is_lower;
  Far<V> size, by_a, by_b, rate;
};

// For shapes of any size, which are scaled by powers of two into the limits above.
template <bool kWithSize, class V>
GRADOPS_OUTLINE FarBetaTail<V> far_beta_tail(V a, V b, BetaPoint<V> point, typename V::Mask wanted) {
  V both = 0, raise_a = 0, raise_b = 0, shrink_a = 0, shrink_b = 0;
  if (any(wanted & are_extreme(a, b))) {
    const V of_a = split(a).exponent, of_b = split(b).exponent, top = max(of_a, of_b);
    const V tiny = split_normal(V(kTinyShape<V>)).exponent, huge = split_normal(V(kHugeShape<V>)).exponent;
    const V least = tiny + min(V(0), top);
    both = max(V(0), tiny - top), raise_a = max(V(0), least - of_a), raise_b = max(V(0), least - of_b);
    const V other_count = scale_far(select(point.is_x, b, a), point.small.exponent);
    const auto is_gamma = max(select(point.is_x, a, b), other_count) < kGammaReach<V>;
    const V shrink = select(is_gamma, max(V(0), top - huge), 0);
    shrink_a = select(point.is_x, 0, shrink), shrink_b = shrink - shrink_a;
    a = scale_far(a, both + raise_a - shrink_a), b = scale_far(b, both + raise_b - shrink_b);
    both = select(sum_overflows(a, b), -1, both);  // quartered shapes double the peak's width
    point.small.exponent = point.small.exponent + shrink;
  }
  const BetaTail<V> tail = beta_tail<true, kWithSize>(a, b, point, wanted);
  const V raise_own = select(tail.is_lower, raise_a, raise_b), raise_other = select(tail.is_lower, raise_b, raise_a);
  return {tail.is_lower, kWithSize ? Far<V>(tail.size() * Far<V>(1, -raise_other)) : Far<V>(1, 0),
          Scaled<V>{tail.by_a, both + raise_a - raise_own - shrink_a},
          Scaled<V>{tail.by_b, both + raise_b - raise_own - shrink_b}, Scaled<V>{tail.rate, -both - raise_own}};
}

// The partials of the lower tail, or of a quantile's u.
template <class V> struct BetaSlopes {
  Far<V> by_a, by_b, by_argument;
};

// by_argument is the partial in u = logit x.
template <class V> GRADOPS_INLINE BetaSlopes<V> beta_slopes(V a, V b, BetaPoint<V> point, typename V::Mask wanted) {
  const FarBetaTail<V> tail = far_beta_tail<true>(a, b, point, wanted);
  const Far<V> size = Far<V>::choose(tail.is_lower, tail.size, -tail.size);
  return {size * tail.by_a, size * tail.by_b, tail.size * tail.rate};
}

}  // namespace gradops::math
