// The inverse. docs/linalg.md has the formulas.
#pragma once

#include "kernels/matrices/algorithms/lu.h"

namespace gradops::kernels::matrices {

// a -> inverse, info
struct Invert {
  GRADOPS_MATRIX_ALGORITHM run(S n, Io& io) {
    Lu<V, S> lu(n);
    io.load(0, lu.factors.block(), lu.factors.at);
    lu.factor();
    finish_and_correct<Invert>(lu, io);
  }

  GRADOPS_FINISH(Factors& lu, Io& io) {
    store_integer(io, 2, lu.info());
    Matrix<V, S> x(lu.factors.n);
    x.fill([](int i, int j) { return V(i == j); });
    lu.solve(x);
    io.store(1, x.block(), x.at);
  }
};

// grad, inverse -> the gradient of a
struct InvertBackward {
  static constexpr int kMatrices = 3;

  GRADOPS_MATRIX_ALGORITHM run(S n, Io& io) {
    Matrix<V, S> g(n), x(n), t(n);
    io.load(0, g.block(), g.at);
    io.load(1, x.block(), x.at);
    const auto live = g.is_nonzero();
    t.multiply(t.n, [&](int i, int m) { return g(i, m); }, [&](int m, int j) { return x(j, m); });
    g.multiply(g.n, [&](int i, int m) { return -x(m, i); }, [&](int m, int j) { return t(m, j); });
    g.keep(live);
    io.store(2, g.block(), g.at);
  }
};

using inverse_algorithms = List<Invert, InvertBackward>;

}  // namespace gradops::kernels::matrices
