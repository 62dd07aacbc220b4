// The sums and the continued fraction of the incomplete beta function. N is a Number, a Dual or a Jet.
// Each lane has its own stopping test, so that its result does not depend on the other lanes.
#pragma once

#include "beta_jet.h"

namespace gradops::math {

template <class N, class V> GRADOPS_INLINE N with_slopes(V value, V by_a, V by_b) {
  if constexpr (std::is_same_v<N, V>) {
    return value;
  } else {
    return {value, by_a, by_b};
  }
}

// Whether a term still changes the sum. The remaining terms add up to at most five times this one.
template <class V> GRADOPS_INLINE typename V::Mask shows_in(V term, V sum) {
  return abs(term) > V::epsilon / 2 * abs(sum);
}

// At an integer b the value's expansions terminate, but those of its derivatives do not.
template <class V> GRADOPS_INLINE typename V::Mask shows_in(Dual<V> term, Dual<V> sum) {
  return shows_in(term.value, sum.value) | shows_in(term.first, sum.first) | shows_in(term.second, sum.second);
}

template <class V> GRADOPS_INLINE typename V::Mask shows_in(Jet<V> term, Jet<V> sum) {
  return shows_in(term.dual, sum.dual) | shows_in(term.aa, sum.aa) | shows_in(term.ab, sum.ab) |
         shows_in(term.bb, sum.bb);
}

// More than any lane takes. The fraction is slowest for a huge a, a tiny b and a y = 1, where its error falls like
// exp(-4 sqrt(depth)). The series is slowest at x = 0.6.
template <class V> constexpr int kMostBetaTerms = V::is_single ? 48 : 144;

// An argument x, with y = 1 - x, that is under (a + 1) / (a + b + 2). `lead` is a y - b x, whose terms cancel.
template <class V> struct BetaArguments {
  V a, b, x, y, lead;
};

// x^a / (a B(a, b)) times 1 plus this is I_x(a, b). For a < 1/2.
template <class N, class V> GRADOPS_INLINE N beta_series(BetaArguments<V> at, typename V::Mask summing) {
  const N a = with_slopes<N, V>(at.a, 1, 0), b = with_slopes<N, V>(at.b, 0, 1);
  N power = 1, sum = 0;
  GRADOPS_NO_UNROLL
  for (int n = 1; n < kMostBetaTerms<V> && any(summing); ++n) {
    power = power * ((-b + V(n)) * at.x * V(1.0 / n));
    const N term = select(summing, power / (a + V(n)), N(0));
    sum = sum + term;
    summing = summing & shows_in(term, sum);
  }
  return a * sum;
}

// x^a y^b / B(a, b) over I_x(a, b): the fraction of DiDonato and Morris (1992), which has `lead` in place of every
// difference that would cancel. It is summed by Steed's method, in a unit that keeps its terms in range.
template <class N, class V> GRADOPS_INLINE N beta_fraction(BetaArguments<V> at, typename V::Mask summing) {
  const N a = with_slopes<N, V>(at.a, 1, 0), b = with_slopes<N, V>(at.b, 0, 1);
  const V x = at.x, unit = 1 / (at.lead + 2);
  const N lead = with_slopes<N, V>(at.lead + 1, at.y, -x);
  N inverse = 1 / (a + 1), sum = (1 - inverse) * lead, term = -with_slopes<N, V>(at.lead + 2, 0, 0), ratio = 1;
  GRADOPS_NO_UNROLL
  for (int m = 1; m < kMostBetaTerms<V> && any(summing); ++m) {
    const V index = m;
    const N next = 1 / (a + V(2 * m + 1)), reach = (b + -index) * x, share = reach * inverse;
    const N numerator = fma(inverse, -index, V(1)) * ((share + x) * unit) * (reach * unit) * index;
    const N later_lead = with_slopes<N, V>(fma(2 - x, index, at.lead + 1), at.y, -x);
    const N denominator = fma(fma(next, V(-m - 1), V(1)), later_lead, fma(share, index, index)) * unit;
    const N carried = numerator * ratio;
    ratio = 1 / (m == 1 ? denominator : denominator + carried);
    term = select(summing, -(term * carried * ratio), N(0));
    sum = sum + term;
    summing = summing & shows_in(term, sum);
    inverse = next;
  }
  return sum;
}

// The same for any shapes. Near the mean of large ones the fraction would take cbrt(min(a, b)) steps. So it is taken
// two standard deviations out, where it has no more than 50, and the Taylor series of the density bridges the gap.
template <class N, class V> GRADOPS_INLINE N beta_rate(BetaArguments<V> at, typename V::Mask wanted) {
  const V n = at.a + at.b, shortfall = 2 * sqrt(n * at.x * at.y) - at.lead;
  const auto bridges = wanted & (min(at.a, at.b) >= 100) & (shortfall > 0);
  const V gap = select(bridges, shortfall, 0), step = gap / n;
  const N far = beta_fraction<N, V>({at.a, at.b, at.x - step, at.y + step, at.lead + gap}, wanted);
  if (!any(bridges)) return far;
  // Over the step, the density changes by (1 - p s)^(a - 1) (1 + q s)^(b - 1), for s from 0 to 1. That is near
  // exp(-2 s^2), whose coefficients 2^j / j! are under an ulp from j = 15 or 26 on.
  const V p = gap / (n * at.x), q = gap / (n * at.y);
  const N fall = with_slopes<N, V>(-at.lead * (p + q), -p, q), skew = with_slopes<N, V>(p - q, 0, 0);
  const N product = with_slopes<N, V>(p * q, 0, 0), bend = with_slopes<N, V>(-n * p * q, -p * q, -p * q);
  N before = 0, coefficient = 1, end = 1, area = 1;
  GRADOPS_NO_UNROLL
  for (int k = 1; k < (V::is_single ? 32 : 56); ++k) {
    const N next = fma(fma(skew, N(k), fall), coefficient, fma(product, N(k), bend) * before) * (1.0 / k);
    before = coefficient, coefficient = next;
    end = end + next;
    area = fma(next, N(1.0 / (k + 1)), area);
  }
  const N beyond = end * with_slopes<N, V>((1 - p) * (1 + q), 0, 0) / far;
  return select(bridges, 1 / fma(area, with_slopes<N, V>(p + q, 0, 0), beyond), far);
}

}  // namespace gradops::math
