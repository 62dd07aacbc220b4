// How the logit u of a Beta(a, b) draw moves with the shapes at a fixed quantile (Figurnov et al. 2018). With L the
// logarithm of the tail that is computed directly, du/da = -(dL/da) / (dL/du), which needs no exponential.
#pragma once

#include "incomplete_beta.h"

namespace gradops::math {

template <class N> struct LogitSlopes {
  N by_a, by_b;
};

// Beyond kFarExpLimit, log x equals u, and no shape brings x back into range. So u is clamped there, and the excess
// `beyond` is subtracted from the partial of L in a (for u < 0) or in b (for u > 0).
template <class V> struct LogitPoint {
  BetaPoint<V> point;
  V beyond;

  GRADOPS_INLINE explicit LogitPoint(V u)
      : point(BetaPoint<V>::at_logit(clamp(u, -kFarExpLimit<V>, kFarExpLimit<V>))),
        beyond(max(V(0), abs(u) - kFarExpLimit<V>)) {}
};

// This and the functions below need positive finite shapes and a finite u.
template <class V> GRADOPS_OUTLINE LogitSlopes<Far<V>> far_logit_slopes(V a, V b, V u, typename V::Mask wanted) {
  const LogitPoint<V> at(u);
  const FarBetaTail<V> tail = far_beta_tail<false>(a, b, at.point, wanted);
  const Far<V> rate = Far<V>::choose(tail.is_lower, -tail.rate, tail.rate);
  return {(tail.by_a + Far(select(u < 0, -at.beyond, 0))) / rate,
          (tail.by_b + Far(select(u < 0, 0, -at.beyond))) / rate};
}

template <class V> struct LogitMotion : LogitSlopes<V> {
  V rate;  // only for shapes that are not extreme
};

template <class V> GRADOPS_OUTLINE LogitMotion<V> logit_slopes(V a, V b, V u, typename V::Mask wanted) {
  const LogitPoint<V> at(u);
  const auto extreme = wanted & are_extreme(a, b);
  const BetaTail<V> tail = beta_tail<true, false>(a, b, at.point, wanted & ~extreme);
  const V rate = select(tail.is_lower, -tail.rate, tail.rate);
  const V by_a = (tail.by_a - select(u < 0, at.beyond, 0)) / rate;
  const V by_b = (tail.by_b - select(u < 0, 0, at.beyond)) / rate;
  if (!any(extreme)) return {{by_a, by_b}, tail.rate};
  const LogitSlopes<Far<V>> far = far_logit_slopes(a, b, u, extreme);
  return {{select(extreme, far.by_a.value(), by_a), select(extreme, far.by_b.value(), by_b)}, tail.rate};
}

// trigamma(a) - trigamma(a + b), with b as a factor of every term: the slope of digamma_difference, negated.
template <class V> GRADOPS_OUTLINE V trigamma_difference(V a, V b) {
  constexpr int steps = kRecurrenceSteps<V>;
  const V own = 1 / (a + steps), both = 1 / (a + steps + b), gap = b * both * own;
  const Dual<V> u{own, -own * own, 0}, v{both, -both * both, 0};
  const Dual<V> series = fma(bernoulli_series<false>(u, v).divided, u + v, Dual<V>(0.5));
  V sum = gap * (1 + fma(series.value, own + both, -series.first));
  GRADOPS_NO_UNROLL
  for (int k = steps - 1; k >= 0; --k) {
    const V first = 1 / (a + k), second = 1 / (a + k + b);
    sum = fma(b * second * first, first + second, sum);
  }
  return sum;
}

// The partials of v = du/da.
template <class V> struct LogitCurvatures {
  V by_a, by_b, by_u;
};

// For two large shapes v is log(1 + t) / (a t), with t = (a + b) x / a - 1, within 1 / min(a, b). This is the limit of
// Temme's (1992) uniform expansion, in which the quantile keeps its deviance.
template <class V> GRADOPS_INLINE LogitCurvatures<V> narrow_logit_curvatures(V a, V b, V v, const BetaSide<V>& side) {
  const BetaArguments<V>& at = side.at;
  const V t = select(side.is_lower, -at.lead, at.lead) / select(side.is_lower, at.a, at.b);
  V series = 0;  // of d(a v) / d log(1 + t). Ten terms leave 8^-10 / 66 for |t| < 1/8
  for (int k = 10; k > 0; --k) series = fma(series, -t, -1.0 / (k * (k + 1)));
  const V slope = select(abs(t) < 0.125, series, fma(-a * v, 1 + t, 1) / t) / a;
  return {-(v + slope / (1 + a / b)) / a, slope / (a + b), slope * select(side.is_lower, at.y, at.x)};
}

template <class V>
GRADOPS_OUTLINE LogitCurvatures<V> logit_curvatures(V first, V second, V u, typename V::Mask wanted) {
  const LogitMotion<V> motion = logit_slopes(first, second, u, wanted);
  const BetaSide<V> side = beta_side(first, second, LogitPoint<V>(u).point);
  const BetaArguments<V>& at = side.at;
  const V a = at.a, b = at.b, n = side.n.high, least = min(a, b), most = max(a, b);
  // The terms below cancel by sqrt(least), which costs as much as the limit's error at epsilon^(-2/3).
  const auto narrow = least > by_type<V>(0x1p15, 0x1p35), small_shape = a < kSmallBetaShape;

  // With the shapes ordered as in BetaSide, L = log(density) - log(rate).
  // For a small a, log(rate) = log(a y^b) - log(1 + series).
  Jet<V> sum = 1;
  if (const auto lanes = wanted & ~narrow & ~small_shape; any(lanes)) sum = beta_rate<Jet<V>>(at, lanes);
  if (const auto lanes = wanted & small_shape; any(lanes))
    sum = select(lanes, beta_series<Jet<V>>(at, lanes) + V(1), sum);
  const Jet<V> rest = partials_of_log(sum) * select(small_shape, 1, -1);
  const V rate_by_a = select(small_shape, 1 / a, 0) - rest.dual.first;  // of the logarithm
  const V rate_by_b = select(small_shape, log1p(-at.x), 0) - rest.dual.second;
  const V of_sum = trigamma(n), of_first = trigamma_difference(first, second);
  const V twice_by_first = select(small_shape & side.is_lower, of_sum - trigamma(a + 1), -of_first) +
                           select(side.is_lower, rest.aa, rest.bb);
  // The slope of log(rate) in u. Far in the tail the formula cancels, so use the first term of its series in x.
  const V drift =
      select((n + 1) * at.x < by_type<V>(0x1p-12, 0x1p-26) * (a + 2), -n * at.x / (a + 1), at.lead - motion.rate);

  const V v = motion.by_a, turn = select(side.is_lower, 1, -1), rate = turn * motion.rate;
  const V by_first = select(side.is_lower, rate_by_a, rate_by_b),
          by_second = select(side.is_lower, rate_by_b, rate_by_a);
  const LogitCurvatures<V> limit = narrow_logit_curvatures(first, second, v, side);
  // The second partials of L go down to min(least, 1) / most^2. Extreme shapes have no `rate`.
  const auto in_range = (min(V(1), least) / most >= V::tiny * most) & ~are_extreme(a, b);
  const auto pick = [&](V of_limit, V general) { return select(narrow, of_limit, select(in_range, general, kNan)); };
  return {pick(limit.by_a, -fma(v, by_first, twice_by_first / rate)),
          pick(limit.by_b, -fma(v, by_second, (of_sum + rest.ab) / rate)),
          pick(limit.by_u, -fma(v, turn * drift, by_first))};
}

}  // namespace gradops::math
