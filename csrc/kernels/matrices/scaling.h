// Scales a matrix's rows and columns by powers of two, where elimination would otherwise be inaccurate or overflow.
#pragma once

#include "kernels/matrices/matrix.h"

namespace gradops::kernels::matrices {

// Rows are scaled if their magnitudes differ by more than this. Partial pivoting prefers large rows, and so loses up to
// as many bits as the rows differ by.
constexpr double kLevelRatio = 0x1p16;
// The product of two numbers between this and its inverse is normal.
template <class T> constexpr double kModerate = sizeof(T) == 4 ? 0x1p63 : 0x1p511;

// The min and the max of some magnitudes.
template <class V> struct Extremes {
  V least = math::kInfinity, most = 0;

  GRADOPS_INLINE void add(V size) { least = min(least, size), most = max(most, size); }
  GRADOPS_INLINE typename V::Mask are_moderate() const {
    return (least >= 1 / kModerate<typename V::Element>)&(most <= kModerate<typename V::Element>);
  }
  GRADOPS_INLINE typename V::Mask are_even() const { return most <= least * kLevelRatio; }
  GRADOPS_INLINE typename V::Mask are_level() const { return are_moderate() & are_even(); }
};

// -inf at 0.
template <class V> GRADOPS_OUTLINE V exponent_of(V x) {
  return select(x == 0, -math::kInfinity, math::split(abs(x)).exponent);
}

// a(i, j) = scaled(i, j) 2^(of_row[i] + of_column[j]), where each row and column of `scaled` has a largest entry
// near 1.
template <class V, class S> struct Scaling {
  Vector<V, S> of_row, of_column;
  V total;
  typename V::Mask lanes;  // the exponents are 0 in the others

  GRADOPS_INLINE explicit Scaling(S n) : of_row(n, n), of_column(n, n) {}

  // Scales `a` in those of the candidate lanes that need it, unless an entry would underflow. Returns whether any did.
  GRADOPS_INLINE bool scale(Matrix<V, S>& a, typename V::Mask candidates) {
    Extremes<V> rows, columns;
    for (int i = 0; i < a.n; ++i) {
      V in_row = 0, in_column = 0;
      for (int j = 0; j < a.n; ++j) {
        in_row = max(abs(a(i, j)), in_row), in_column = max(abs(a(j, i)), in_column);
        candidates = candidates & math::is_finite(a(i, j));
      }
      a.n.set(of_row[i], in_row);
      rows.add(in_row), columns.add(in_column);
    }
    lanes = candidates & ~(rows.are_level() & columns.are_moderate());
    if (!a.n.holds_for_some(lanes)) return false;
    for (const int i : a.n.share(0, a.n)) {
      const V size = select(rows.are_even(), rows.most, of_row[i]);  // one scale for similar rows keeps the pivot order
      of_row[i] = select(size == 0, 0, exponent_of(size));
    }
    for (int j = 0; j < a.n; ++j) {
      const Exponents range = range_of_column(a, j, of_row);
      a.n.set(of_column[j], range.top);
      lanes = lanes & (range.top - range.bottom < V::bias - 1);
    }
    total = 0;
    for (int k = 0; k < a.n; ++k) {
      a.n.set(of_row[k], select(lanes, of_row[k], 0));
      a.n.set(of_column[k], select(lanes, of_column[k], 0));
      total = total + of_row[k] + of_column[k];
    }
    a.fill([&](int i, int j) { return math::scale_far(a(i, j), -of_row[i] - of_column[j]); });
    return a.n.holds_for_some(lanes);
  }

  // b <- 2^-after solve(2^-before b). During the solve, each column is also scaled to centre its exponents on 0.
  template <class C, class Solve>
  GRADOPS_INLINE void around(Matrix<V, S, C>& b, const V* before, const V* after, Solve solve) {
    Vector<V, S> centres(b.n, b.columns);
    for (const int j : b.n.share(0, b.columns)) {
      const auto [bottom, top] = range_of_column(b, j, before);
      centres[j] = select(lanes, max(floor(0.5 * (top + bottom)), top - (V::bias - 1)), 0);
    }
    b.fill([&](int i, int j) { return math::scale_far(b(i, j), -before[i] - centres[j]); });
    solve();
    b.fill([&](int i, int j) { return math::scale_far(b(i, j), centres[j] - after[i]); });
  }

 private:
  struct Exponents {
    V bottom, top;
  };

  // The min and the max, over column j's non-zero entries, of the entry's exponent minus of_rows. Zeros if none.
  template <class C> GRADOPS_INLINE static Exponents range_of_column(Matrix<V, S, C>& a, int j, const V* of_rows) {
    V bottom = math::kInfinity, top = -math::kInfinity;
    for (int i = 0; i < a.n; ++i) {
      const V exponent = exponent_of(a(i, j)) - of_rows[i];
      bottom = select(a(i, j) == 0, bottom, min(exponent, bottom)), top = max(exponent, top);
    }
    return {select(bottom <= top, bottom, 0), select(bottom <= top, top, 0)};
  }
};

}  // namespace gradops::kernels::matrices
