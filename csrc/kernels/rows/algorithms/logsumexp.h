// The logarithm of a sum of exponentials, and its slope. docs/ops.md has the formulas.
#pragma once

#include "kernels/rows/exponentials.h"

namespace gradops::kernels::rows {

struct Logsumexp : LongFormula {
  GRADOPS_ROW_ALGORITHM run(Io& io) {
    Exponentials<V> sum(io);
    sum.add_up(io);
    io.store(sum.top + sum.log_of_sum(), 0);
  }
};

template <class V, class Io> GRADOPS_INLINE void write_shares(Io& io, V grad) {
  Exponentials<V> sum(io);
  const auto term = sum.add_up_and_keep(io);
  io.map([=](Entry<V> at) { return values(chain(grad, sum.share_of(at.first, term(at)))); });
}

struct LogsumexpBackward : LongFormula {
  GRADOPS_ROW_ALGORITHM run(Io& io) { write_shares(io, io.number(0)); }
};

struct LogsumexpSlope {
  GRADOPS_ROW_ALGORITHM run(Io& io) { write_shares(io, V(1)); }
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
