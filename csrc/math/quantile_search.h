// Finds where a log-concave distribution function equals p, by Householder's method on the logarithm of a tail.
#pragma once

#include "tail.h"

namespace gradops::math {

template <class V> struct Quantile {
  Far<V> point;    // exp(u)
  Far<V> stretch;  // du/dp
};

// Stop once the derivatives change by less than this over a step. The remaining error is its fourth power, an ulp.
template <class V> constexpr double kLastStep = by_type<V>(0x1p-6, 0x1p-13);
// Most searches take two or three steps.
constexpr int kMostQuantileSteps = 12;

// The logarithms of p and 1 - p.
template <class V> struct TailLogs {
  Wide<V> lower, upper;
};

template <class V> GRADOPS_INLINE TailLogs<V> tail_logs(V p) {
  const Wide<V> q = exact_ordered_sum(V(1), -p);
  return {log_wide(split(p)), log_wide(split(q.high)) + Wide<V>{q.low / q.high, 0}};
}

// `tail_at(point, wanted)` gives a Tail, whose logarithm is to meet one of the `targets`. The lanes that are not
// `searching` return anything.
template <class V, class TailAt>
GRADOPS_INLINE Quantile<V> search_quantile(V p, TailLogs<V> targets, Far<V> point, typename V::Mask searching,
                                           TailAt tail_at) {
  constexpr double kEnd = static_cast<int>(kFarExpLimit<V> * kLog2E);  // beyond, every derivative is out of range
  V rate = 1, target = 1;
  GRADOPS_NO_UNROLL
  for (int k = 0; k < kMostQuantileSteps && any(searching); ++k) {
    const Tail<V> tail = tail_at(point, searching);
    const Wide<V> miss =
        choose(tail.is_lower, targets.lower, targets.upper) + -(tail.exponent + log_wide(split(tail.factor)));
    // The derivative of log(tail), and the first three of that derivative's logarithm.
    const V slope = select(tail.is_lower, tail.rate, -tail.rate);
    const V first = tail.tilt - slope, second = fma(-slope, first, tail.bend), both = fma(first, first, second);
    const V third = fma(-slope, both, tail.twist);
    const V newton = clamp((miss.high + miss.low) / slope, -kEnd, kEnd), change = first * newton;
    const V bending = abs(newton) * max(abs(first), sqrt(abs(second)));
    V step = newton * fma(change, 0.5, 1) / fma(both * newton, newton * (1.0 / 6), 1 + change);
    // Far from the root, model the slope as exponential in u. That is exact in a Gamma distribution's far upper tail.
    if (const auto far = bending > 0.5; any(far)) {
      const V limited = max(V(-0.9), change);
      step = select(far, newton * select(abs(limited) < V::epsilon, 1, log1p(limited) / limited), step);
    }
    Far<V> moved = point * far_exp(Wide<V>{step, 0});
    moved = Scaled<V>{moved.fraction, moved.exponent};
    moved.exponent = clamp(moved.exponent, -kEnd, kEnd);
    const auto leaves = (abs(point.exponent) >= kEnd) & (point.exponent * step > 0);
    // The rate at the root itself: for a large shape, it differs from that at the rounded root.
    const V growth = step * fma(step, fma(step * (1.0 / 6), third, 0.5 * second), first);
    rate = select(searching, tail.rate * select(leaves, 1, exp(growth)), rate);
    target = select(searching, select(tail.is_lower, p, 1 - p), target);
    point = Far<V>::choose(searching, moved, point);
    searching = searching & ~leaves & (max(abs(newton), bending) > kLastStep<V>);
  }
  return {point, 1 / (Far(rate) * Far(target))};
}

}  // namespace gradops::math
