// The matrix product.
#pragma once

#include "kernels/matrices/algorithm.h"

namespace gradops::kernels::matrices {

// a, b -> a b. The option is 1 if a is a gradient, and 2 if b is. The zero rule then applies to that operand.
struct Product : AnyShape {
  static constexpr int kMatrices = 3;

  GRADOPS_MATRIX_ALGORITHM run(S side, Io& io) {
    on_sides<V>(side.resized(io.rows(0)), side.resized(io.rows(1)), side.resized(io.columns(1)), io);
  }

  template <class V, class M, class K, class N, class Io> GRADOPS_INLINE static void on_sides(M m, K k, N n, Io& io) {
    Matrix<V, M, K> a(m, k);
    Matrix<V, K, N> b(k, n);
    Matrix<V, M, N> product(m, n);
    io.load(0, a.block(), a.at);
    io.load(1, b.block(), b.at);
    product.multiply(k, [&](int i, int j) { return a(i, j); }, [&](int i, int j) { return b(i, j); });
    if (io.option(0) != 0) product.keep(io.option(0) == 1 ? a.is_nonzero() : b.is_nonzero());
    io.store(2, product.block(), product.at);
  }
};

using product_algorithms = List<Product>;

}  // namespace gradops::kernels::matrices
