// Eigenvalues and eigenvectors of a symmetric matrix. docs/linalg.md has the formulas.
#pragma once

#include "kernels/matrices/basis.h"
#include "kernels/matrices/jacobi.h"

namespace gradops::kernels::matrices {

template <class V, class S> struct Eigen {
  Matrix<V, S> a, vectors;  // the vectors are its rows
  Vector<V, S> values;      // rising

  GRADOPS_INLINE explicit Eigen(S n) : a(n), vectors(n), values(n, n) {}

  // From the lower triangle of `a`, which it overwrites.
  GRADOPS_OUTLINE_ON_CPU void compute(bool with_vectors) {
    const S n = a.n;
    const Levelling<V> levelling(a, /*is_lower=*/true);
    vectors.fill([](int i, int j) { return V(i == j); });
    Turns<V, S> turns(n);
    for (int sweep = 0; sweep < kMostSweeps; ++sweep) {
      auto is_active = V(0) != 0;
      for (const int i : n.share(1, n)) {
        for (int j = 0; j < i; ++j) is_active = is_active | is_coupled(a(j, j), a(i, i), a(i, j), 1);
      }
      is_active = n.anywhere(is_active);
      if (!n.holds_for_some(is_active)) break;
      GRADOPS_UNROLL
      for (int round = 0; round < n; ++round) turn_pairs(n, round % 2, turns, is_active, with_vectors);
    }
    for (const int i : n.share(0, n)) values[i] = a(i, i);
    sort_by_turns</*kRises=*/true, V>(n, values, [&](Turn<V> turn, int row) {
      if (with_vectors) turn.apply_to_rows(vectors, row);
    });
    for (const int i : n.share(0, n)) values[i] = levelling.restored(values[i]);
    if (with_vectors) levelling.finish_vectors(vectors);
  }

 private:
  GRADOPS_INLINE void turn_pairs(S n, int first, Turns<V, S>& turns, typename V::Mask is_active, bool with_vectors) {
    const int pairs = (n - first) / 2;
    for (const int pair : n.share(0, pairs)) {
      const int p = first + 2 * pair, q = p + 1;
      const V upper = a(p, p), lower = a(q, q), g = a(q, p);
      const auto coupled = is_coupled(upper, lower, g, 1);
      const V moved = turns.find(pair, upper, lower, g, coupled, is_active);
      a(p, p) = select(is_active, lower + moved, upper), a(q, q) = select(is_active, upper - moved, lower);
      a(q, p) = select(is_active, select(coupled, 0, -g), g);
    }
    for (const int pair : n.share(0, pairs)) {
      const int p = first + 2 * pair;
      const Turn<V> turn = turns[pair];
      V *const upper = &a(p, 0), *const lower = &a(p + 1, 0);
      for (int other = 0, j = first; other < pair; ++other, j += 2) {
        V w = upper[j], x = upper[j + 1], y = lower[j], z = lower[j + 1];
        turn.apply(w, y), turn.apply(x, z), turns[other].apply(w, x), turns[other].apply(y, z);
        upper[j] = w, upper[j + 1] = x, lower[j] = y, lower[j + 1] = z;
      }
      if (first == 1) turn.apply(upper[0], lower[0]);  // the first and the last index may have no partner
      if (first + 2 * pairs < n) turn.apply(a(n - 1, p), a(n - 1, p + 1));
      if (with_vectors) turn.apply_to_rows(vectors, p);
    }
  }
};

// a -> values, and perhaps vectors
struct Eigh {
  GRADOPS_MATRIX_ALGORITHM run(S n, Io& io) {
    Eigen<V, S> eigen(n);
    io.load(0, eigen.a.block(), eigen.a.at);
    eigen.compute(io.has(2));
    io.store(1, column_of(n), eigen.values);
    if (io.has(2)) io.store(2, eigen.vectors.block(0, /*transposed=*/true), eigen.vectors.at);
  }
};

// grad of values, grad of vectors, values, vectors -> the gradient of a. The two options say which of the input
// gradients are defined.
struct EighBackward {
  static constexpr int kMatrices = 3;

  GRADOPS_MATRIX_ALGORITHM run(S n, Io& io) {
    Matrix<V, S> grad(n), vectors(n), x(n);
    Vector<V, S> values(n, n), by_values(n, n), uses(n, n);
    load_or_clear<V>(io, 0, io.option(0) != 0, n, by_values);
    load_or_clear(io, 1, io.option(1) != 0, grad);
    io.load(2, column_of(n), values);
    io.load(3, vectors.block(), vectors.at);
    auto live = V(0) != 0;
    for (const int j : n.share(0, n)) {
      V size = 0;
      for (int i = 0; i < n; ++i) size = size + abs(grad(i, j));
      uses[j] = size, live = live | (size != 0) | (by_values[j] != 0);
    }
    live = n.anywhere(live);
    x.multiply(n, [&](int i, int m) { return vectors(m, i); }, [&](int m, int j) { return grad(m, j); });
    fill_mirrored(x, 1, [&](int i, int j) {
      if (i == j) return V(by_values[i]);
      return select(uses[i] + uses[j] != 0, 0.5 * (x(i, j) - x(j, i)) / (values[j] - values[i]), 0);
    });
    change_basis<false>(x, 1, vectors, grad);
    x.keep(live);
    io.store(4, x.block(), x.at);
  }
};

using eigen_algorithms = List<Eigh, EighBackward>;

}  // namespace gradops::kernels::matrices
