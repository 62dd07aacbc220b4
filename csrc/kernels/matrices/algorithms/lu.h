// LU factors, on which inverses, solutions and determinants build.
#pragma once

#include "kernels/matrices/algorithm.h"

namespace gradops::kernels::matrices {

// P A = L U with partial pivoting, packed as LAPACK packs it.
template <class V, class S> struct Lu {
  Matrix<V, S> factors;
  V pivots[S::kCapacity];

  GRADOPS_INLINE explicit Lu(S n) : factors(n) {}

  // Factors the matrix that `factors` holds. Returns LAPACK's info: the first zero pivot, counted from 1.
  GRADOPS_INLINE V factor() {
    auto& a = factors;
    V info = 0;
    for (int k = 0; k < a.n; ++k) {
      V largest = abs(a(k, k)), pivot = k + 1;
      for (int i = k + 1; i < a.n; ++i) {
        pivot = select(abs(a(i, k)) > largest, i + 1, pivot);
        largest = max(abs(a(i, k)), largest);
      }
      a.swap_rows(k, pivots[k] = pivot);
      info = select((largest == 0) & (info == 0), k + 1, info);
      const V divisor = select(largest == 0, 1, a(k, k));  // the column is all zeros then
      for (int i = k + 1; i < a.n; ++i) {
        const V multiplier = a(i, k) = a(i, k) / divisor;  // a reciprocal would miss that two rows are equal
        for (int j = k + 1; j < a.n; ++j) a(i, j) = fma(-multiplier, a(k, j), a(i, j));
      }
    }
    return info;
  }

  GRADOPS_INLINE void solve(Matrix<V, S>& b) {
    const auto entry = [&](int i, int j) { return factors(i, j); };
    for (int k = 0; k < b.n; ++k) b.swap_rows(k, pivots[k]);
    substitute<true, true>(entry, b);
    substitute<false, false>(entry, b);
  }

  GRADOPS_INLINE void solve_transposed(Matrix<V, S>& b) {
    substitute<true, false>([&](int i, int j) { return factors(j, i); }, b);
    undo_lower_transposed(b);
  }

  // b <- P^T L^-T b
  GRADOPS_INLINE void undo_lower_transposed(Matrix<V, S>& b) {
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

// a -> lu, pivots, info
struct Factor {
  GRADOPS_MATRIX_ALGORITHM run(S n, Io& io) {
    Lu<V, S> lu(n);
    io.load(0, lu.factors.block(), lu.factors.at);
    store_integer(io, 3, lu.factor());
    lu.store(io, 1);
  }
};

using lu_algorithms = List<Factor>;

}  // namespace gradops::kernels::matrices
