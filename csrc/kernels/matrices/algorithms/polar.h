// The polar decomposition. docs/linalg.md has the formulas.
#pragma once

#include "kernels/matrices/algorithms/singular.h"

namespace gradops::kernels::matrices {

// a -> u, p, and p's eigenvectors and eigenvalues. With `is_rotation`, det(u) = 1 and the last value may be negative.
struct Polar : AnyShape {
  static constexpr int kMatrices = 4;

  GRADOPS_MATRIX_ALGORITHM run(S m, Io& io) {
    const S n = m.resized(io.columns(0));
    Singular<V, S> svd(m, n, n);
    Matrix<V, S> p(n);
    io.load(0, svd.columns.block(0, /*transposed=*/true), svd.columns.at);
    svd.compute(/*with_vectors=*/true);
    if (io.option(0) != 0) {
      for (const int j : n.share(0, m)) svd.left(n - 1, j) = svd.left(n - 1, j) * svd.orientation;
      n.set(svd.values[n - 1], svd.values[n - 1] * svd.orientation);
    }
    multiply<true, false>(svd.columns, svd.right, svd.left);
    compose<V>(p, svd.values, svd.right);
    io.store(1, svd.columns.block(0, /*transposed=*/true), svd.columns.at);
    io.store(2, p.block(), p.at);
    io.store(3, svd.right.block(0, /*transposed=*/true), svd.right.at);
    io.store(4, column_of(n), svd.values);
  }
};

// grad of u, grad of p, u, p, vectors, values -> the gradient of a. The two options say which of the input gradients
// are defined.
struct PolarBackward : AnyShape {
  static constexpr int kMatrices = 7;

  GRADOPS_MATRIX_ALGORITHM run(S side, Io& io) {
    const S m = side.resized(io.rows(0)), n = side.resized(io.columns(0));
    Matrix<V, S> u(m, n), by_u(m, n), result(m, n), by_p(n), vectors(n), x(n), spare(n);
    Vector<V, S> values(n, n);
    load_or_clear(io, 0, io.option(0) != 0, by_u);
    load_or_clear(io, 1, io.option(1) != 0, by_p);
    io.load(2, u.block(), u.at);
    io.load(4, vectors.block(), vectors.at);
    io.load(5, column_of(n), values);
    const auto live = by_u.is_nonzero() | by_p.is_nonzero();
    multiply<true, false>(x, u, by_u);
    if (m > n) {  // the part at right angles to u, times the inverse of p
      add_product(by_u, u, [&](int k, int j) { return -x(k, j); });
      multiply<false, false>(result, by_u, vectors);
      by_u.fill([&](int i, int j) { return chain(result(i, j), 1 / values[j]); });
      multiply<false, true>(result, by_u, vectors);
    } else {
      result.fill([](int, int) { return V(0); });
    }
    if (io.option(1) != 0) {
      project(by_p, 1);
      io.load(3, spare.block(), spare.at);
      add_product(x, spare, [&](int k, int j) { return by_p(k, j); });
    }
    weigh(x, -1, vectors, spare, [&](int i, int j) { return 2 / (values[i] + values[j]); });
    x.fill([&](int i, int j) { return x(i, j) + by_p(i, j); });
    add_product(result, u, [&](int k, int j) { return x(k, j); });
    result.keep(live);
    io.store(6, result.block(), result.at);
  }
};

using polar_algorithms = List<Polar, PolarBackward>;

}  // namespace gradops::kernels::matrices
