// Small matrices of Numbers: one for each SIMD lane, CUDA thread or team of threads. Lanes cannot diverge, so rows are
// swapped with select.
#pragma once

#include "kernels/matrices/size.h"
#include "math/basic.h"

// For a long function that several algorithms share. On a GPU it stays inline, as a call would spill the matrices.
#ifdef __CUDACC__
#define GRADOPS_OUTLINE_ON_CPU GRADOPS_INLINE
#else
#define GRADOPS_OUTLINE_ON_CPU GRADOPS_OUTLINE
#endif

namespace gradops::kernels::matrices {

// start + the sum of a(m) b(m) over m in [begin, end).
template <class V, class A, class B> GRADOPS_INLINE V add_products(V start, int begin, int end, A a, B b) {
  for (int m = begin; m < end; ++m) start = fma(a(m), b(m), start);
  return start;
}

// As add_rows, for kWidth entries at a time from j on. They share the loads of a, and hide each other's latency.
template <int kWidth, class V, class A, class B>
GRADOPS_INLINE void add_blocks(V* row, int& j, int columns, int begin, int end, A a, B b) {
  for (; j + kWidth <= columns; j += kWidth) {
    V sums[kWidth];
    GRADOPS_ALWAYS_UNROLL
    for (int k = 0; k < kWidth; ++k) sums[k] = row[j + k];
    for (int m = begin; m < end; ++m) {
      const V factor = a(m);
      GRADOPS_ALWAYS_UNROLL
      for (int k = 0; k < kWidth; ++k) sums[k] = fma(factor, b(m, j + k), sums[k]);
    }
    GRADOPS_ALWAYS_UNROLL
    for (int k = 0; k < kWidth; ++k) row[j + k] = sums[k];
  }
}

// Adds the sum of a(m) b(m, j) over m in [begin, end) to each entry j of a row.
template <class S, class V, class A, class B>
GRADOPS_INLINE void add_rows(S n, V* row, int columns, int begin, int end, A a, B b) {
  int j = 0;
  if constexpr (S::kCapacity > kLargestSize) add_blocks<8>(row, j, columns, begin, end, a, b);
  if constexpr (!S::kIsShared && S::kCapacity > 4) add_blocks<4>(row, j, columns, begin, end, a, b);
  for (const int k : n.share(j, columns)) row[k] = add_products(row[k], begin, end, a, [&](int m) { return b(m, k); });
}

// An n x columns matrix, square by default. `Columns` is an int or a Size.
template <class V, class S, class Columns = S> struct Matrix {
  S n;
  Columns columns;
  typename S::template Array<V, S::kCapacity * S::kCapacity> at;

  GRADOPS_INLINE Matrix(S n, Columns columns) : n(n), columns(columns), at(n, n * S::pitch(columns)) {}
  GRADOPS_INLINE explicit Matrix(S n) : Matrix(n, n) {}
  GRADOPS_INLINE V& operator()(int i, int j) { return at[i * S::pitch(columns) + j]; }
  GRADOPS_INLINE Block block(int64_t first_column = 0, bool transposed = false) const {
    return {0, first_column, n, columns, transposed};
  }

  // Each member of a team takes a column.
  template <class Visit> GRADOPS_INLINE void for_each_entry(Visit visit) const {
    if constexpr (S::kIsShared) {
      for (const int j : n.share(0, columns)) {
        for (int i = 0; i < n; ++i) visit(i, j);
      }
    } else {
      for (int i = 0; i < n; ++i) {
        for (int j = 0; j < columns; ++j) visit(i, j);
      }
    }
  }

  template <class Entry> GRADOPS_INLINE void fill(Entry entry) {
    for_each_entry([&](int i, int j) { (*this)(i, j) = entry(i, j); });
  }

  // The product of the matrices whose entries a and b give, or with kLower only its lower triangle.
  template <bool kLower = false, class A, class B> GRADOPS_INLINE void multiply(int depth, A a, B b) {
    int i = 0;
    if constexpr (!kLower && !S::kIsShared && S::kCapacity > 4) {
      for (; i + 2 <= n && columns >= 4; i += 2) multiply_two_rows(i, depth, a, b);
    }
    for (; i < n; ++i) {
      const int count = kLower ? i + 1 : columns;
      for (const int j : n.share(0, count)) (*this)(i, j) = 0;
      add_rows(n, &(*this)(i, 0), count, 0, depth, [&](int m) { return a(i, m); }, b);
    }
  }

  // Eight independent sums keep both FMA units busy. The last block of columns overlaps the one before.
  template <class A, class B> GRADOPS_INLINE void multiply_two_rows(int i, int depth, A a, B b) {
    for (int next = 0; next < columns; next += 4) {
      const int j = next + 4 <= columns ? next : columns - 4;
      V sums[8] = {0, 0, 0, 0, 0, 0, 0, 0};
      for (int m = 0; m < depth; ++m) {
        GRADOPS_ALWAYS_UNROLL
        for (int k = 0; k < 8; ++k) sums[k] = fma(a(i + k / 4, m), b(m, j + k % 4), sums[k]);
      }
      GRADOPS_ALWAYS_UNROLL
      for (int k = 0; k < 8; ++k) (*this)(i + k / 4, j + k % 4) = sums[k];
    }
  }

  GRADOPS_INLINE typename V::Mask is_nonzero() {
    auto nonzero = V(0) != 0;
    for_each_entry([&](int i, int j) { nonzero = nonzero | ((*this)(i, j) != 0); });
    return n.anywhere(nonzero);
  }

  // The zero rule, for a whole matrix: only the lanes whose gradient was not zero keep their result.
  GRADOPS_INLINE void keep(typename V::Mask lanes) {
    if (!n.holds_for_some(~lanes)) return;
    fill([&](int i, int j) { return select(lanes, (*this)(i, j), 0); });
  }

  // Swaps row k with the row, at or below it, whose number counted from 1 is `pivot`.
  GRADOPS_INLINE void swap_rows(int k, V pivot) {
    if (!n.holds_for_some(pivot != k + 1)) return;
    if constexpr (S::kIsShared) {  // unlike registers, shared memory can be indexed at run time
      const int i = pivot.uniform() > k && pivot.uniform() <= n ? static_cast<int>(pivot.uniform()) - 1 : k;
      for (const int j : n.share(0, columns)) {
        const V upper = (*this)(k, j);
        (*this)(k, j) = (*this)(i, j), (*this)(i, j) = upper;
      }
    }
    for (int i = k + 1; i < n && !S::kIsShared; ++i) {
      const auto chosen = pivot == i + 1;
      if (!n.holds_for_some(chosen)) continue;
      for (const int j : n.share(0, columns)) {
        const V upper = (*this)(k, j), lower = (*this)(i, j);
        (*this)(k, j) = select(chosen, lower, upper);
        (*this)(i, j) = select(chosen, upper, lower);
      }
    }
  }
};

// x <- a b, where either may be transposed.
template <bool kTurnsA, bool kTurnsB, class V, class S>
GRADOPS_OUTLINE_ON_CPU void multiply(Matrix<V, S>& x, Matrix<V, S>& a, Matrix<V, S>& b) {
  x.multiply(
      kTurnsA ? a.n : a.columns, [&](int i, int m) { return kTurnsA ? a(m, i) : a(i, m); },
      [&](int m, int j) { return kTurnsB ? b(j, m) : b(m, j); });
}

// x <- x + a b
template <class V, class S, class B> GRADOPS_INLINE void add_product(Matrix<V, S>& x, Matrix<V, S>& a, B b) {
  for (int i = 0; i < x.n; ++i) add_rows(x.n, &x(i, 0), x.columns, 0, a.columns, [&](int m) { return a(i, m); }, b);
}

// Overwrites b with T^-1 b, for the triangular T whose entries `entry` gives.
template <bool kLower, bool kUnitDiagonal, class V, class S, class C, class Entry>
GRADOPS_INLINE void substitute(Entry entry, Matrix<V, S, C>& b) {
  for (int step = 0; step < b.n; ++step) {
    const int i = kLower ? step : b.n - 1 - step, begin = kLower ? 0 : i + 1, end = kLower ? i : b.n;
    add_rows(
        b.n, &b(i, 0), b.columns, begin, end, [&](int m) { return -entry(i, m); },
        [&](int m, int j) { return b(m, j); });
    if constexpr (!kUnitDiagonal) {
      const V inverse = 1 / entry(i, i);
      for (const int j : b.n.share(0, b.columns)) b(i, j) = b(i, j) * inverse;
    }
  }
}

}  // namespace gradops::kernels::matrices
