// LU factors, on which inverses, solutions and determinants build.
#pragma once

#include "kernels/matrices/algorithm.h"
#include "kernels/matrices/scaling.h"

namespace gradops::kernels::matrices {

// P A = L U with partial pivoting, packed as LAPACK packs it.
template <class V, class S> struct Lu {
  Matrix<V, S> factors;
  Vector<V, S> pivots;

  GRADOPS_INLINE explicit Lu(S n) : factors(n), pivots(n, n) {}

  // Factors the matrix that `factors` holds.
  GRADOPS_INLINE void factor() {
    auto& a = factors;
    for (int k = 0; k < a.n; ++k) {
      V largest = abs(a(k, k)), pivot = k + 1;
      for (int i = k + 1; i < a.n; ++i) {
        pivot = select(abs(a(i, k)) > largest, i + 1, pivot);
        largest = max(abs(a(i, k)), largest);
      }
      a.n.set(pivots[k], pivot);
      a.swap_rows(k, pivot);
      const V divisor = select(largest == 0, 1, a(k, k));  // the column is all zeros then
      for (const int i : a.n.share(k + 1, a.n)) {
        const V multiplier = a(i, k) = a(i, k) / divisor;  // a reciprocal would not cancel equal rows exactly
        for (int j = k + 1; j < a.n; ++j) a(i, j) = fma(-multiplier, a(k, j), a(i, j));
      }
    }
  }

  // As in LAPACK: the first zero pivot, counted from 1.
  GRADOPS_INLINE V info() {
    V first = 0;
    for (int k = factors.n - 1; k >= 0; --k) first = select(factors(k, k) == 0, k + 1, first);
    return first;
  }

  // The lanes whose matrix may be badly scaled. Also reads U's off-diagonal, since a large row may have a small pivot.
  GRADOPS_INLINE typename V::Mask suspects() {
    Extremes<V> sizes;
    for (int k = 0; k < factors.n; ++k) {
      V in_row = 0;
      for (int j = k + 1; j < factors.n; ++j) in_row = max(abs(factors(k, j)), in_row);
      sizes.add(abs(factors(k, k)));
      sizes.most = max(in_row, sizes.most);
    }
    return ~sizes.are_level();
  }

  template <class C> GRADOPS_INLINE void solve(Matrix<V, S, C>& b) {
    const auto entry = [&](int i, int j) { return factors(i, j); };
    for (int k = 0; k < b.n; ++k) b.swap_rows(k, pivots[k]);
    substitute<true, true>(entry, b);
    substitute<false, false>(entry, b);
  }

  template <class C> GRADOPS_INLINE void solve_transposed(Matrix<V, S, C>& b) {
    substitute<true, false>([&](int i, int j) { return factors(j, i); }, b);
    undo_lower_transposed(b);
  }

  // b <- P^T L^-T b
  template <class C> GRADOPS_INLINE void undo_lower_transposed(Matrix<V, S, C>& b) {
    substitute<false, true>([&](int i, int j) { return factors(j, i); }, b);
    for (int k = b.n - 1; k >= 0; --k) b.swap_rows(k, pivots[k]);
  }

  // The operand `first` holds the factors, and the next one the pivots.
  template <class Io> GRADOPS_INLINE void load(Io& io, int first) {
    io.load(first, factors.block(), factors.at);
    io.load_integers(first + 1, 0, factors.n, pivots);
  }
  template <class Io> GRADOPS_INLINE void store(Io& io, int first) {
    io.store(first, factors.block(), factors.at);
    io.store_integers(first + 1, 0, factors.n, pivots);
  }
};

// The factors of a scaled matrix. Its solves undo the scaling, so they solve with the original matrix.
template <class V, class S> struct ScaledLu : Lu<V, S> {
  Scaling<V, S> scaling;

  GRADOPS_INLINE explicit ScaledLu(S n) : Lu<V, S>(n), scaling(n) {}

  template <class C> GRADOPS_INLINE void solve(Matrix<V, S, C>& b) {
    scaling.around(b, scaling.of_row, scaling.of_column, [&] { Lu<V, S>::solve(b); });
  }
  template <class C> GRADOPS_INLINE void solve_transposed(Matrix<V, S, C>& b) {
    scaling.around(b, scaling.of_column, scaling.of_row, [&] { Lu<V, S>::solve_transposed(b); });
  }
};

template <class Lu> constexpr bool kIsScaled = requires(Lu& lu) { lu.scaling; };

template <class Algorithm, class V, class S, class Io>
GRADOPS_OUTLINE void finish_again_scaled(S n, Io io, typename V::Mask suspects) {
  ScaledLu<V, S> lu(n);
  io.load(0, lu.factors.block(), lu.factors.at);
  if (!lu.scaling.scale(lu.factors, suspects)) return;
  lu.factor();
  Algorithm::template finish<V, S>(lu, io);
}

// If operand 0 is badly scaled in some lane, refactors it scaled and reruns Algorithm::finish. The other lanes get
// bit-identical results again.
template <class Algorithm, class V, class S, class Io>
GRADOPS_INLINE void correct(S n, Io& io, typename V::Mask suspects) {
  if (!n.holds_for_some(suspects)) [[likely]]
    return;
  finish_again_scaled<Algorithm, V>(n.for_rare_path(), io.for_rare_path(), suspects);
}

template <class Algorithm, class V, class S, class Io> GRADOPS_INLINE void finish_and_correct(Lu<V, S>& lu, Io& io) {
  const auto suspects = lu.suspects();
  Algorithm::template finish<V, S>(lu, io);
  correct<Algorithm, V>(lu.factors.n, io, suspects);
}

// The part of an algorithm that takes an Lu or a ScaledLu.
#define GRADOPS_FINISH template <class V, class S, class Factors, class Io> GRADOPS_INLINE static void finish

// a -> lu, pivots, info
struct Factor {
  GRADOPS_MATRIX_ALGORITHM run(S n, Io& io) {
    Lu<V, S> lu(n);
    io.load(0, lu.factors.block(), lu.factors.at);
    lu.factor();
    lu.store(io, 1);
    finish_and_correct<Factor>(lu, io);
  }
  GRADOPS_FINISH(Factors& lu, Io& io) { store_integer(io, 3, lu.info()); }
};

using lu_algorithms = List<Factor>;

}  // namespace gradops::kernels::matrices
