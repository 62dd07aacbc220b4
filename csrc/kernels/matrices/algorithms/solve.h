// Linear systems. docs/linalg.md has the formulas.
#pragma once

#include "kernels/matrices/algorithms/lu.h"

namespace gradops::kernels::matrices {

// a, b -> x, lu, pivots, info
struct Solve {
  static constexpr int kByColumns = 0b110;

  GRADOPS_MATRIX_ALGORITHM run(S n, Io& io) {
    Lu<V, S> lu(n);
    io.load(0, lu.factors.block(), lu.factors.at);
    lu.factor();
    if (io.has(3)) lu.store(io, 3);
    finish_and_correct<Solve>(lu, io);
  }

  GRADOPS_FINISH(Factors& lu, Io& io) {
    if (io.has(5)) store_integer(io, 5, lu.info());
    for_each_run(lu.factors.n, io.columns(1), [&](int64_t first, auto columns) {
      Matrix<V, S, decltype(columns)> x(lu.factors.n, columns);
      io.load(1, x.block(first), x.at);
      lu.solve(x);
      io.store(2, x.block(first), x.at);
    });
  }
};

// a, lu, pivots, grad, x -> the gradient of b, and that of a if it is wanted
struct SolveBackward {
  static constexpr int kMatrices = 4;

  GRADOPS_MATRIX_ALGORITHM run(S n, Io& io) {
    Lu<V, S> lu(n);
    lu.load(io, 1);
    finish_and_correct<SolveBackward>(lu, io);
  }

  GRADOPS_FINISH(Factors& lu, Io& io) {
    const S n = lu.factors.n;
    Matrix<V, S> by_a(n);
    by_a.fill([](int, int) { return V(0); });
    for_each_run(n, io.columns(3), [&](int64_t first, auto columns) {
      Matrix<V, S, decltype(columns)> g(n, columns), x(n, columns);
      io.load(3, g.block(first), g.at);
      const auto live = g.is_nonzero();
      lu.solve_transposed(g);
      g.keep(live);
      io.store(5, g.block(first), g.at);
      if (!io.has(6)) return;
      io.load(4, x.block(first), x.at);
      x.keep(live);
      by_a.fill([&](int i, int j) {
        return add_products(by_a(i, j), 0, columns, [&](int m) { return -g(i, m); }, [&](int m) { return x(j, m); });
      });
    });
    if (io.has(6)) io.store(6, by_a.block(), by_a.at);
  }
};

using solve_algorithms = List<Solve, SolveBackward>;

}  // namespace gradops::kernels::matrices
