// The Cholesky factor. docs/linalg.md has the formulas.
#pragma once

#include "kernels/matrices/algorithm.h"

namespace gradops::kernels::matrices {

// a -> its lower factor, info. Reads only the lower triangle. With the option `upper`, both are transposed. With
// `fails_as_torch` it fails as LAPACK does: also at a NaN, and leaving the remaining columns unchanged.
struct Cholesky {
  GRADOPS_MATRIX_ALGORITHM run(S n, Io& io) {
    Matrix<V, S> a(n);
    const Block whole = a.block(0, /*transposed=*/io.option(0) != 0);
    io.load(0, whole, a.at);
    const auto as_lapack = V(io.option(1)) != 0;
    V info = 0;
    for (int j = 0; j < n; ++j) {
      const auto reduced = [&](int i) {
        return add_products(a(i, j), 0, j, [&](int m) { return -a(i, m); }, [&](int m) { return a(j, m); });
      };
      const V pivot = reduced(j), root = sqrt(pivot), inverse = 1 / root;
      info = select(~(pivot > 0) & (info == 0), j + 1, info);
      const auto has_stopped = (info != 0) & as_lapack;
      n.set(a(j, j), select(has_stopped, select(info == j + 1, pivot, a(j, j)), root));
      for (const int i : n.share(j + 1, n)) {
        a(i, j) = select(has_stopped, a(i, j), reduced(i) * inverse);
        a(j, i) = 0;
      }
    }
    io.store(1, whole, a.at);
    if (n.holds_for_some(info != 0) && io.option(1) == 0) {  // a NaN input is no failure, but a NaN from overflow is
      io.load(0, whole, a.at);
      for (int i = 0; i < n; ++i) {
        for (int j = 0; j <= i; ++j) info = select(a(i, j) == a(i, j), info, 0);
      }
    }
    store_integer(io, 2, info);
  }
};

// grad, lower factor -> the symmetric gradient of a (Murray 2016, arXiv:1602.07527)
struct CholeskyBackward : RunsSingly {
  GRADOPS_MATRIX_ALGORITHM run(S n, Io& io) {
    Matrix<V, S> g(n), l(n);
    io.load(0, g.block(), g.at);
    io.load(1, l.block(), l.at);
    const auto live = g.is_nonzero();
    for (int i = 0; i < n; ++i) {  // row i is not read again
      for (const int j : n.share(0, i + 1)) {
        g(j, i) = g(i, j) =
            0.5 * add_products(V(0), i, n, [&](int m) { return l(m, i); }, [&](int m) { return g(m, j); });
      }
    }
    substitute<false, false>([&](int i, int j) { return l(j, i); }, g);
    // The second solve, from the right, needs only one triangle, and mirroring it makes the result exactly symmetric.
    for (int j = n - 1; j >= 0; --j) {
      const V inverse = 1 / l(j, j);
      for (const int i : n.share(0, j + 1)) {
        g(j, i) = g(i, j) =
            inverse * add_products(g(i, j), j + 1, n, [&](int m) { return -g(i, m); }, [&](int m) { return l(m, j); });
      }
    }
    g.keep(live);
    io.store(2, g.block(), g.at);
  }
};

// x <- (l l^T)^-1 x
template <class V, class S, class C> GRADOPS_INLINE void solve_with_factor(Matrix<V, S>& l, Matrix<V, S, C>& x) {
  substitute<true, false>([&](int i, int j) { return l(i, j); }, x);
  substitute<false, false>([&](int i, int j) { return l(j, i); }, x);
}

// lower factor, b -> x
struct CholeskySolve : RunsSingly {
  GRADOPS_MATRIX_ALGORITHM run(S n, Io& io) {
    Matrix<V, S> l(n);
    io.load(0, l.block(), l.at);
    for_each_run(n, io.columns(1), [&](int64_t first, auto columns) {
      Matrix<V, S, decltype(columns)> x(n, columns);
      io.load(1, x.block(first), x.at);
      solve_with_factor(l, x);
      io.store(2, x.block(first), x.at);
    });
  }
};

// lower factor, grad, x -> the gradient h of b, and that of the factor, which is -(h x^T + x h^T) l
struct CholeskySolveBackward : RunsSingly {
  static constexpr int kMatrices = 5;

  GRADOPS_MATRIX_ALGORITHM run(S n, Io& io) {
    Matrix<V, S> l(n), by_l(n);
    io.load(0, l.block(), l.at);
    by_l.fill([](int, int) { return V(0); });
    auto live = V(0) != 0;
    for_each_run(n, io.columns(1), [&](int64_t first, auto columns) {
      Matrix<V, S, decltype(columns)> h(n, columns), x(n, columns);
      io.load(1, h.block(first), h.at);
      io.load(2, x.block(first), x.at);
      const auto is_live = h.is_nonzero();
      live = live | is_live;
      solve_with_factor(l, h);
      h.keep(is_live), x.keep(is_live);
      io.store(3, h.block(first), h.at);
      Matrix<V, S> product(n);  // a row for each column
      for (int term = 0; term < 2; ++term) {
        auto &left = term ? x : h, &right = term ? h : x;
        for (int i = 0; i < columns; ++i) {
          for (const int j : n.share(0, n)) product(i, j) = 0;
          add_rows(
              n, &product(i, 0), n, 0, n, [&](int m) { return right(m, i); }, [&](int m, int j) { return l(m, j); });
        }
        for (int i = 0; i < n; ++i)
          add_rows(
              n, &by_l(i, 0), n, 0, columns, [&](int m) { return -left(i, m); },
              [&](int m, int j) { return product(m, j); });
      }
    });
    by_l.keep(live);
    io.store(4, by_l.block(), by_l.at);
  }
};

using cholesky_algorithms = List<Cholesky, CholeskyBackward, CholeskySolve, CholeskySolveBackward>;

}  // namespace gradops::kernels::matrices
