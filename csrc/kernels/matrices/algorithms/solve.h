// Linear systems. docs/linalg.md has the formulas.
#pragma once

#include "kernels/matrices/algorithms/lu.h"

namespace gradops::kernels::matrices {

// a, b -> x, lu, pivots, info
struct Solve {
  GRADOPS_MATRIX_ALGORITHM run(S n, Io& io) {
    Lu<V, S> lu(n);
    io.load(0, lu.factors.block(), lu.factors.at);
    store_integer(io, 5, lu.factor());
    lu.store(io, 3);
    for_each_run<S>(io.columns(1), [&](int64_t first, auto columns) {
      Matrix<V, S> x(n, columns);
      io.load(1, x.block(first), x.at);
      lu.solve(x);
      io.store(2, x.block(first), x.at);
    });
  }
};

// lu, pivots, grad, x -> the gradient of b, and that of a if it is wanted
struct SolveBackward {
  GRADOPS_MATRIX_ALGORITHM run(S n, Io& io) {
    Lu<V, S> lu(n);
    lu.load(io, 0);
    Matrix<V, S> by_a(n);
    by_a.fill([](int, int) { return V(0); });
    for_each_run<S>(io.columns(2), [&](int64_t first, auto columns) {
      Matrix<V, S> g(n, columns), x(n, columns);
      io.load(2, g.block(first), g.at);
      const auto live = g.is_nonzero();
      lu.solve_transposed(g);
      g.keep(live);
      io.store(4, g.block(first), g.at);
      if (!io.has(5)) return;
      io.load(3, x.block(first), x.at);
      x.keep(live);
      by_a.fill([&](int i, int j) {
        return add_products(by_a(i, j), 0, columns, [&](int m) { return -g(i, m); }, [&](int m) { return x(j, m); });
      });
    });
    if (io.has(5)) io.store(5, by_a.block(), by_a.at);
  }
};

using solve_algorithms = List<Solve, SolveBackward>;

}  // namespace gradops::kernels::matrices
