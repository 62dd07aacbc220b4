// Symmetric and skew matrices in the basis of some eigenvectors. `sign` is 1 for a symmetric one, and else -1.
#pragma once

#include "kernels/matrices/algorithm.h"

namespace gradops::kernels::matrices {

// The zero rule.
template <class V> GRADOPS_INLINE V chain(V grad, V slope) { return select(grad != 0, grad * slope, 0); }

// Sets the lower triangle to entry(i, j), and the upper to `sign` times that. entry may read x(i, j) and x(j, i).
template <class V, class S, class Entry> GRADOPS_INLINE void fill_mirrored(Matrix<V, S>& x, double sign, Entry entry) {
  for (const int i : x.n.share(0, x.n)) {
    for (int j = 0; j <= i; ++j) {
      const V lower = entry(i, j);
      x(j, i) = sign * lower, x(i, j) = lower;
    }
  }
}

template <class V, class S> GRADOPS_INLINE void project(Matrix<V, S>& x, double sign) {
  fill_mirrored(x, sign, [&](int i, int j) { return fma(x(j, i), 0.5 * sign, 0.5 * x(i, j)); });
}

// x <- V x V^T, or V^T x V with kInto. Only one triangle is computed, which makes the symmetry exact.
template <bool kInto, class V, class S>
GRADOPS_OUTLINE_ON_CPU void change_basis(Matrix<V, S>& x, double sign, Matrix<V, S>& vectors, Matrix<V, S>& spare) {
  const auto turn = [&](int i, int m) { return kInto ? vectors(m, i) : vectors(i, m); };
  spare.multiply(x.n, turn, [&](int m, int j) { return x(m, j); });
  x.template multiply</*kLower=*/true>(
      x.n, [&](int i, int m) { return spare(i, m); }, [&](int m, int j) { return turn(j, m); });
  fill_mirrored(x, sign, [&](int i, int j) { return i == j && sign < 0 ? V(0) : x(i, j); });
}

// x <- V (weights o (V^T x V)) V^T, for the symmetric or the skew part of x.
template <class V, class S, class Weight>
GRADOPS_INLINE void weigh(Matrix<V, S>& x, double sign, Matrix<V, S>& vectors, Matrix<V, S>& spare, Weight weight) {
  project(x, sign);
  change_basis<true>(x, sign, vectors, spare);
  fill_mirrored(x, sign, [&](int i, int j) { return chain(x(i, j), weight(i, j)); });
  change_basis<false>(x, sign, vectors, spare);
}

// x <- the sum of values(m) r r^T over the rows r.
template <class V, class S> GRADOPS_INLINE void compose(Matrix<V, S>& x, const V* values, Matrix<V, S>& rows) {
  x.template multiply</*kLower=*/true>(
      x.n, [&](int i, int m) { return rows(m, i) * values[m]; }, [&](int m, int j) { return rows(m, j); });
  fill_mirrored(x, 1, [&](int i, int j) { return x(i, j); });
}

}  // namespace gradops::kernels::matrices
