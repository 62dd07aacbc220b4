// The cross product.
#pragma once

#include "kernels/matrices/algorithm.h"
#include "math/wide.h"

namespace gradops::kernels::matrices {

// Exact products keep it accurate for nearly parallel vectors.
template <class V> GRADOPS_INLINE void cross(const V* x, const V* y, V* z) {
  GRADOPS_UNROLL
  for (int k = 0; k < 3; ++k) {
    const int i = (k + 1) % 3, j = (k + 2) % 3;
    const math::Wide<V> second = math::exact_product(x[j], y[i]);
    z[k] = fma(x[i], y[j], -second.high) - select(math::is_finite(second.high), second.low, 0);
  }
}

// x, y -> their cross product, all as columns
struct Cross : AnySize {
  GRADOPS_MATRIX_ALGORITHM run(S, Io& io) {
    const Block column{0, 0, 3, 1};
    V x[3], y[3], z[3];
    io.load(0, column, x);
    io.load(1, column, y);
    cross(x, y, z);
    io.store(2, column, z);
  }
};

// grad, v -> grad x v under the zero rule, or v x grad with the option `reversed`
struct CrossBackward : AnySize {
  GRADOPS_MATRIX_ALGORITHM run(S, Io& io) {
    Matrix<V, Size<3>, Size<1>> g({3}, {1}), v({3}, {1}), result({3}, {1});
    io.load(0, g.block(), g.at);
    io.load(1, v.block(), v.at);
    io.option(0) != 0 ? cross<V>(v.at, g.at, result.at) : cross<V>(g.at, v.at, result.at);
    result.keep(g.is_nonzero());
    io.store(2, result.block(), result.at);
  }
};

using cross_algorithms = List<Cross, CrossBackward>;

}  // namespace gradops::kernels::matrices
