// The running logarithm of a sum of exponentials, and its derivative. docs/ops.md has the formulas.
#pragma once

#include "kernels/rows/algorithm.h"
#include "math/exp.h"
#include "math/log.h"

namespace gradops::kernels::rows {

// exp(low - high) for low <= high, and 1 for equal infinities.
template <class V> GRADOPS_INLINE V fall(V low, V high) {
  constexpr double least = -math::kExpLimit<V>;
  const math::Wide<V> gap = math::exact_sum(low, -high);
  const V y =
      math::exp_scaled_down(math::Wide<V>{max(V(least), gap.high), select(gap.high > least, gap.low, 0)}).value();
  return select(low == high, 1, y);
}

// Of some elements x with weights w: the sum of exp(x - top) is 1 + excess, and that of w exp(x - top) is `weighted`.
// The compiler drops the sum that an algorithm does not use.
template <class V> struct RunningSum {
  V top, excess, weighted;

  GRADOPS_INLINE static RunningSum empty() { return {-math::kInfinity, -1, 0}; }

  // `max` keeps a NaN in b out of `top`. It reaches only `factor`, where the zero rule applies.
  GRADOPS_INLINE friend RunningSum join(RunningSum a, RunningSum b) {
    const auto rises = b.top > a.top;
    const V top = max(b.top, a.top), factor = fall(min(a.top, b.top), top);
    return {top, fma(1 + select(rises, a.excess, b.excess), factor, select(rises, b.excess, a.excess)),
            chain(select(rises, a.weighted, b.weighted), factor) + select(rises, b.weighted, a.weighted)};
  }
};

// Scans the first row, with the second as its weights.
template <class V, class Io, class Finish> GRADOPS_INLINE void scan_forwards(Io& io, Finish finish) {
  io.template scan<false>([](Entry<V> at) { return RunningSum<V>{at.first, 0, at.second}; }, finish);
}

struct Logcumsumexp : Scanning {
  GRADOPS_ROW_ALGORITHM run(Io& io) {
    scan_forwards<V>(io, [](RunningSum<V> sum, Entry<V>) { return values(sum.top + math::log1p(sum.excess)); });
  }
};

// x, tangent -> the output's tangent: the mean of the tangent over each prefix, weighted by that prefix's softmax.
struct RunningMean : Scanning {
  GRADOPS_ROW_ALGORITHM run(Io& io) {
    scan_forwards<V>(io, [](RunningSum<V> sum, Entry<V>) { return values(chain(sum.weighted, 1 / (1 + sum.excess))); });
  }
};

// The transpose of RunningMean takes two scans. The first maps x and grad to the running max, and grad / the running
// sum. Using the rounded output y of logcumsumexp instead would cost about |y| ulp.
struct RunningShares : Scanning {
  GRADOPS_ROW_ALGORITHM run(Io& io) {
    scan_forwards<V>(
        io, [](RunningSum<V> sum, Entry<V> at) { return values(sum.top, chain(at.second, 1 / (1 + sum.excess))); });
  }
};

// The second takes x and those two outputs. For each x it sums exp(x - top) times the share, from its index onward.
struct LaterShares : Scanning {
  GRADOPS_ROW_ALGORITHM run(Io& io) {
    io.template scan<true>(
        [](Entry<V> at) { return RunningSum<V>{-at.second, 0, at.third}; },
        [](RunningSum<V> sum, Entry<V> at) { return values(chain(sum.weighted, fall(at.first, at.second))); });
  }
};

using logcumsumexp_algorithms = List<Logcumsumexp, RunningMean, RunningShares, LaterShares>;

}  // namespace gradops::kernels::rows
