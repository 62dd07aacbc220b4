// What Jacobi's methods for eigenvalues and for singular values share.
//
// A round rotates the pairs (0, 1), (2, 3), ... or (1, 2), (3, 4), ..., and each rotation (Turn) also swaps its pair.
// So all pairs meet in the n rounds of a sweep, and a round's rotations are independent (Luk and Park 1989, SIAM J.
// Sci. Stat. Comput. 10). A converged matrix rotates by 0, so its result does not depend on the rest of the batch.
#pragma once

#include "kernels/matrices/algorithm.h"

namespace gradops::kernels::matrices {

// Convergence is quadratic, and takes under 12 sweeps at size 16.
constexpr int kMostSweeps = 30;

// Scales a matrix so that its largest entry is near 2^20. Then no fourth power overflows, and no significant one
// underflows. A non-finite matrix is replaced by zeros, and its results by NaN.
template <class V> struct Levelling {
  static constexpr int kExponent = 20;
  V exponent, spoil;

  Levelling() = default;
  template <class S> GRADOPS_INLINE Levelling(Matrix<V, S>& a, bool is_lower) {
    V largest = 0;
    spoil = 0;
    for (int i = 0; i < a.n; ++i) {
      for (int j = 0; j < (is_lower ? i + 1 : a.columns); ++j) {
        largest = max(abs(a(i, j)), largest), spoil = fma(a(i, j), 0, spoil);
      }
    }
    exponent = math::split(select((spoil == 0) & (largest > 0), largest, 1)).exponent - kExponent;
    a.fill([&](int i, int j) { return select(spoil == 0, math::scale(a(i, j), -exponent), 0); });
  }

  // NaN if the matrix was not finite. Also maps -0 to 0, so that extra rotations by 0 cannot change a zero's sign.
  GRADOPS_INLINE V marked(V x) const { return x + spoil; }
  // Renormalises the rows with one Newton step, since the rotations' rounding errors accumulate in their norms.
  template <class S> GRADOPS_INLINE void finish_vectors(Matrix<V, S>& rows) const {
    for (const int i : rows.n.share(0, rows.n)) {
      const auto entry = [&](int j) { return rows(i, j); };
      const V correction = -0.5 * add_products(V(-1), 0, rows.columns, entry, entry);
      for (int j = 0; j < rows.columns; ++j) rows(i, j) = marked(fma(rows(i, j), correction, rows(i, j)));
    }
  }
  GRADOPS_INLINE V restored(V x) const { return marked(math::scale(x, exponent)); }
};

// Whether [[a, g], [g, b]] needs a rotation. A test relative to a and b keeps small values accurate (Demmel and Veselic
// 1992, SIAM J. Matrix Anal. Appl. 13). `floor` stops rotations on rounding noise, and keeps g^2 normal.
template <class V> GRADOPS_INLINE typename V::Mask is_coupled(V a, V b, V g, double squared_epsilons) {
  constexpr double floor = (1 << Levelling<V>::kExponent) * V::epsilon * V::epsilon * V::epsilon;
  return g * g > fma(abs(a * b), squared_epsilons * V::epsilon * V::epsilon, floor * floor);
}

template <class V> struct Turn {
  V cosine, sine;

  GRADOPS_INLINE void apply(V& x, V& y) const {
    const V first = x, second = y;
    x = fma(cosine, first, -(sine * second)), y = fma(sine, first, cosine * second);
  }
  template <class S> GRADOPS_INLINE void apply_to_rows(Matrix<V, S>& a, int first) const {
    V *const upper = &a(first, 0), *const lower = &a(first + 1, 0);
    const int columns = a.columns;
    for (int j = 0; j < columns; ++j) apply(upper[j], lower[j]);
  }
};

// The rotations of one round.
template <class V, class S> struct Turns {
  Vector<V, S> cosines, sines;

  GRADOPS_INLINE explicit Turns(S n) : cosines(n, n), sines(n, n) {}
  GRADOPS_INLINE Turn<V> operator[](int pair) const { return {cosines[pair], sines[pair]}; }

  // Finds the rotation that diagonalises [[a, g], [g, b]], plus 90 degrees to swap. Returns the d of (a - d, b + d).
  GRADOPS_INLINE V find(int pair, V a, V b, V g, typename V::Mask coupled, typename V::Mask is_active) {
    g = select(coupled, g, 0);
    const V half_gap = select(coupled, 0.5 * (b - a), 1), opposite = select(half_gap < 0, -g, g);
    const V adjacent = abs(half_gap) + sqrt(fma(half_gap, half_gap, g * g));
    const V length = sqrt(fma(adjacent, adjacent, g * g));
    cosines[pair] = select(is_active, opposite / length, 1), sines[pair] = select(is_active, -adjacent / length, 0);
    return opposite / adjacent * g;
  }
};

// Sorts the keys, and calls follow(turn, row) for each pair of rows. A swap is a rotation by 90 degrees, which
// preserves the determinant.
template <bool kRises, class V, class S, class Follow> GRADOPS_INLINE void sort_by_turns(S n, V* keys, Follow follow) {
  GRADOPS_UNROLL
  for (int round = 0; round < n - (n == 2); ++round) {
    for (const int pair : n.share(0, (n - round % 2) / 2)) {
      const int p = round % 2 + 2 * pair;
      const V first = keys[p], second = keys[p + 1];
      const auto swaps = kRises ? second < first : first < second;
      keys[p] = select(swaps, second, first), keys[p + 1] = select(swaps, first, second);
      follow(Turn<V>{select(swaps, 0, 1), select(swaps, 1, 0)}, p);
    }
  }
}

}  // namespace gradops::kernels::matrices
