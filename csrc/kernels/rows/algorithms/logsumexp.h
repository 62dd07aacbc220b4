// The logarithm of a sum of exponentials, and its slope. docs/reductions.md has the formulas.
#pragma once

#include "kernels/rows/algorithm.h"
#include "math/exp.h"
#include "math/log.h"

namespace gradops::kernels::rows {

// The sum of exp(x - top) is 1 + excess. Counting the largest terms apart keeps a small excess exact, and gives equal
// infinities equal shares.
template <class V> struct Exponentials {
  V top, excess;

  template <RowIo Io> GRADOPS_INLINE explicit Exponentials(Io& io) {
    const V largest = top = fold<Max>(io, [](V x) { return values(x); }).at[0];
    const auto sums = fold<Sum>(io, [=](V x) {
      return values(select(x == largest, 0, math::decay(largest - x).value()), select(x == largest, 1, 0));
    });
    excess = sums.at[0] + (sums.at[1] - 1);
  }

  template <class Io> GRADOPS_INLINE void write_softmax(Io& io, V grad) const {
    const V largest = top, share = 1 / (1 + excess);
    io.map([=](V x) {
      return values(chain(grad, select(x == largest, share, math::decay(math::exact_sum(x, -largest)).times(share))));
    });
  }
};

struct Logsumexp {
  GRADOPS_ROW_ALGORITHM run(Io& io) {
    const Exponentials<V> sum(io);
    io.store(sum.top + math::log1p(sum.excess), 0);
  }
};

struct LogsumexpBackward {
  GRADOPS_ROW_ALGORITHM run(Io& io) { Exponentials<V>(io).write_softmax(io, io.number(0)); }
};

struct LogsumexpSlope {
  GRADOPS_ROW_ALGORITHM run(Io& io) { Exponentials<V>(io).write_softmax(io, V(1)); }
};

// Takes x, grad and the rounded output. Infinities that are equal to the output share the gradient.
struct LogsumexpFromOutputBackward {
  GRADOPS_ROW_ALGORITHM run(Io& io) {
    const V grad = io.number(0), total = io.number(1);
    const auto is_infinite = abs(total) == math::kInfinity;
    const V ties = io.template fold<Sum>(is_infinite, [=](V x) { return values(select(x == total, 1, 0)); }).at[0];
    const V share = select(is_infinite, 1 / ties, 1);
    io.map([=](V x) { return values(chain(grad, select(x == total, share, math::decay(total - x).value()))); });
  }
};

using logsumexp_algorithms = List<Logsumexp, LogsumexpBackward, LogsumexpSlope, LogsumexpFromOutputBackward>;

}  // namespace gradops::kernels::rows
