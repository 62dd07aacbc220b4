// The matrix product.
#pragma once

#include "kernels/matrices/algorithm.h"

namespace gradops::kernels::matrices {

// a, b -> a b. The option is 1 if a is a gradient, and 2 if b is. The zero rule then applies to that operand.
struct Product : AnyShape {
  static constexpr int kMatrices = 3;

  GRADOPS_MATRIX_ALGORITHM run(S side, Io& io) {
    const S m = side.resized(io.rows(0)), k = side.resized(io.rows(1)), n = side.resized(io.columns(1));
    Matrix<V, S> a(m, k), b(k, n), product(m, n);
    io.load(0, a.block(), a.at);
    io.load(1, b.block(), b.at);
    multiply<false, false>(product, a, b);
    if (io.option(0) != 0) product.keep(io.option(0) == 1 ? a.is_nonzero() : b.is_nonzero());
    io.store(2, product.block(), product.at);
  }
};

using product_algorithms = List<Product>;

}  // namespace gradops::kernels::matrices
