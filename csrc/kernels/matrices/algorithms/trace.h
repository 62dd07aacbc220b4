// The trace.
#pragma once

#include "kernels/matrices/algorithm.h"
#include "math/wide.h"

namespace gradops::kernels::matrices {

// x -> the sum of its diagonal, with the rounding errors summed too
struct Trace : AnySize {
  GRADOPS_MATRIX_ALGORITHM run(S, Io& io) {
    math::Wide<V> sum{0, 0};
    for (int64_t k = 0; k < io.rows(0) && k < io.columns(0); ++k)
      sum = sum + math::Wide<V>{load_entry<V>(io, 0, k, k), 0};
    store_number(io, 1, select(math::is_finite(sum.high), sum.high + sum.low, sum.high));
  }
};

using trace_algorithms = List<Trace>;

}  // namespace gradops::kernels::matrices
