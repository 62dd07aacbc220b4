// What Jacobi's methods for eigenvalues and for singular values share.
//
// A round turns the neighbours (0, 1), (2, 3), ... or (1, 2), (3, 4), ..., and each turn also swaps its pair. So all
// pairs meet in the n rounds of a sweep, and the turns of a round are independent (Luk and Park 1989, SIAM J. Sci.
// Stat. Comput. 10). A matrix that has converged turns by 0, so its neighbours in the batch change no bit of it.
#pragma once

#include "kernels/matrices/algorithm.h"

namespace gradops::kernels::matrices {

// Convergence is quadratic, and takes under 12 sweeps at size 16.
constexpr int kMostSweeps = 30;

// Brings a matrix's largest entry near 2^20. No fourth power overflows then, and none that counts underflows. A matrix
// that is not finite becomes zeros, and its results NaN.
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

  // This also turns -0 into 0, which a turn by 0 may or may not have done.
  GRADOPS_INLINE V marked(V x) const { return x + spoil; }
  // The turns' rounding errors add up in the lengths of the rows, so one step of Newton's method makes those 1 again.
  template <class S> GRADOPS_INLINE void finish_vectors(Matrix<V, S>& rows) const {
    for (const int i : rows.n.share(0, rows.n)) {
      const auto entry = [&](int j) { return rows(i, j); };
      const V correction = -0.5 * add_products(V(-1), 0, rows.columns, entry, entry);
      for (int j = 0; j < rows.columns; ++j) rows(i, j) = marked(fma(rows(i, j), correction, rows(i, j)));
    }
  }
  GRADOPS_INLINE V restored(V x) const { return marked(math::scale(x, exponent)); }
};

// Whether [[a, g], [g, b]] is worth a turn. A test against the pair's own diagonal keeps small values accurate (Demmel
// and Veselic 1992, SIAM J. Matrix Anal. Appl. 13). The floor ends the work on rounding errors, and keeps g^2 normal.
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

// The turns of a round.
template <class V, class S> struct Turns {
  Vector<V, S> cosines, sines;

  GRADOPS_INLINE explicit Turns(S n) : cosines(n, n), sines(n, n) {}
  GRADOPS_INLINE Turn<V> operator[](int pair) const { return {cosines[pair], sines[pair]}; }

  // Finds the turn that makes [[a, g], [g, b]] diagonal, and a quarter turn more. Returns what moves from a to b.
  GRADOPS_INLINE V find(int pair, V a, V b, V g, typename V::Mask coupled, typename V::Mask is_active) {
    g = select(coupled, g, 0);
    const V half_gap = select(coupled, 0.5 * (b - a), 1), opposite = select(half_gap < 0, -g, g);
    const V adjacent = abs(half_gap) + sqrt(fma(half_gap, half_gap, g * g));
    const V length = sqrt(fma(adjacent, adjacent, g * g));
    cosines[pair] = select(is_active, opposite / length, 1), sines[pair] = select(is_active, -adjacent / length, 0);
    return opposite / adjacent * g;
  }
};

// Sorts the keys, and calls follow(turn, row) for each pair of rows. A swap is a quarter turn, which keeps a
// determinant.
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
