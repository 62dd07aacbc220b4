// The singular value decomposition. docs/linalg.md has the formulas.
#pragma once

#include "kernels/matrices/basis.h"
#include "kernels/matrices/jacobi.h"

namespace gradops::kernels::matrices {

// a = left^T diag(values) right, for an m x n matrix with m >= n. The singular vectors are rows.
template <class V, class S> struct Singular {
  Matrix<V, S> columns, right, left;  // `columns` holds the transpose of a
  Vector<V, S> values;                // falling
  V orientation;                      // of a square matrix: det(left), where det(right) is 1

  GRADOPS_INLINE Singular(S m, S n, S rows_of_left) : columns(n, m), right(n), left(rows_of_left, m), values(n, n) {}

  // One-sided Jacobi (Hestenes 1958, J. SIAM 6): rotates the columns until orthogonal. Their norms are the values.
  GRADOPS_OUTLINE_ON_CPU void compute(bool with_vectors) {
    const S n = columns.n;
    const Levelling<V> levelling(columns, /*is_lower=*/false);
    right.fill([](int i, int j) { return V(i == j); });
    make_orthogonal(n, with_vectors);
    for (const int i : n.share(0, n)) values[i] = normalise(i);
    sort_by_turns</*kRises=*/false, V>(n, values, [&](Turn<V> turn, int row) {
      if (with_vectors) turn.apply_to_rows(columns, row), turn.apply_to_rows(right, row);
    });
    for (const int i : n.share(0, n)) values[i] = levelling.restored(values[i]);
    if (!with_vectors) return;
    complete(n, columns.columns);
    levelling.finish_vectors(right), levelling.finish_vectors(left);
  }

 private:
  GRADOPS_INLINE V dot(const V* x, const V* y, int begin = 0) const {
    return add_products(V(0), begin, columns.columns, [&](int j) { return x[j]; }, [&](int j) { return y[j]; });
  }

  // The tolerance allows for the error of a dot product of m terms, about sqrt(m) epsilons.
  GRADOPS_INLINE void make_orthogonal(S n, bool with_vectors) {
    const int m = columns.columns;
    Turns<V, S> turns(n);
    for (int sweep = 0; sweep < kMostSweeps; ++sweep) {
      for (const int i : n.share(0, n)) values[i] = dot(&columns(i, 0), &columns(i, 0));
      auto is_active = V(0) != 0;
      for (const int i : n.share(1, n)) {
        for (int j = 0; j < i && (S::kIsShared || S::kCapacity <= 4 || !all(is_active)); ++j)
          is_active = is_active | is_coupled<V>(values[j], values[i], dot(&columns(j, 0), &columns(i, 0)), m);
      }
      is_active = n.anywhere(is_active);
      if (!n.holds_for_some(is_active)) break;
      GRADOPS_UNROLL
      for (int round = 0; round < n; ++round) {
        const int first = round % 2, pairs = (n - first) / 2;
        for (const int pair : n.share(0, pairs)) {
          const V *x = &columns(first + 2 * pair, 0), *y = &columns(first + 2 * pair + 1, 0);
          V a = 0, b = 0, g = 0;
          for (int j = 0; j < m; ++j) a = fma(x[j], x[j], a), b = fma(y[j], y[j], b), g = fma(x[j], y[j], g);
          turns.find(pair, a, b, g, is_coupled(a, b, g, m / 4.0), is_active);
        }
        for (const int pair : n.share(0, pairs)) {
          const Turn<V> turn = turns[pair];
          turn.apply_to_rows(columns, first + 2 * pair);
          if (with_vectors) turn.apply_to_rows(right, first + 2 * pair);
        }
      }
    }
  }

  // Brings a column's largest entry near 1, and returns the length that it had.
  GRADOPS_INLINE V normalise(int i) {
    V *const x = &columns(i, 0), largest = 0;
    for (int j = 0; j < columns.columns; ++j) largest = max(abs(x[j]), largest);
    const V exponent = math::moderate_exponent(largest), factor = math::power_of_two(-exponent);
    for (int j = 0; j < columns.columns; ++j) x[j] = x[j] * factor;
    return sqrt(dot(x, x)) * math::power_of_two(exponent);
  }

  // Builds `left` by Householder QR of the columns. Q is orthogonal at any rank, and the signs give its determinant.
  GRADOPS_INLINE void complete(S n, S m) {
    Vector<V, S> factors(n, n), signs(n, n);
    const auto reflect = [&](V* x, int k) {
      const V part = factors[k] * dot(x, &columns(k, 0), k);
      for (int j = k; j < m; ++j) x[j] = fma(part, columns(k, j), x[j]);
    };
    orientation = 1;
    GRADOPS_UNROLL
    for (int k = 0; k < n; ++k) {
      const V squares = dot(&columns(k, 0), &columns(k, 0), k);
      const auto is_lost = squares < V::epsilon * V::epsilon;  // any direction will do, so it takes the k-th axis
      const V lead = select(is_lost, 1, columns(k, k)), length = sqrt(select(is_lost, 1, squares));
      const V sign = select(lead < 0, -1, 1);
      orientation = orientation * sign;
      for ([[maybe_unused]] const int once : n.share(0, 1)) {
        columns(k, k) = fma(sign, length, lead), factors[k] = -1 / (length * (length + abs(lead))), signs[k] = -sign;
      }
      for (const int i : n.share(k + 1, n)) reflect(&columns(i, 0), k);
    }
    for (const int i : n.share(0, left.n)) {
      for (int j = 0; j < m; ++j) left(i, j) = i != j ? V(0) : i < n ? V(signs[i]) : V(1);
      for (int k = i < n ? i : n - 1; k >= 0; --k) reflect(&left(i, 0), k);
    }
  }
};

// a -> values, and perhaps u and vh. A wide matrix is taken as its transpose.
struct Svd : AnyShape {
  static constexpr int kMatrices = 3;

  GRADOPS_MATRIX_ALGORITHM run(S side, Io& io) {
    const bool is_wide = io.rows(0) < io.columns(0), with_vectors = io.has(2) || io.has(3);
    const S n = side.resized(is_wide ? io.rows(0) : io.columns(0));
    Singular<V, S> svd(side, n, side.resized(!with_vectors ? 0 : is_wide ? io.rows(3) : io.columns(2)));
    io.load(0, svd.columns.block(0, /*transposed=*/!is_wide), svd.columns.at);
    svd.compute(with_vectors);
    io.store(1, column_of(n), svd.values);
    if (!with_vectors) return;
    io.store(is_wide ? 3 : 2, svd.left.block(0, /*transposed=*/!is_wide), svd.left.at);
    io.store(is_wide ? 2 : 3, svd.right.block(0, /*transposed=*/is_wide), svd.right.at);
  }
};

// The gradients of the values, of u and of v, then values, u, v -> the gradient of a, which is square or tall. The
// options say which of the input gradients are defined.
struct SvdBackward : AnyShape {
  static constexpr int kMatrices = 5;

  GRADOPS_MATRIX_ALGORITHM run(S side, Io& io) {
    const S m = side.resized(io.rows(4)), n = side.resized(io.columns(4));
    Matrix<V, S> u(m, n), by_u(m, n), v(n), x(n), y(n);
    Vector<V, S> values(n, n), by_values(n, n), uses(n, n);
    load_or_clear<V>(io, 0, io.option(0) != 0, n, by_values);
    load_or_clear(io, 1, io.option(1) != 0, by_u);
    load_or_clear(io, 2, io.option(2) != 0, x);
    io.load(3, column_of(n), values);
    io.load(4, u.block(), u.at);
    io.load(5, v.block(), v.at);
    auto live = V(0) != 0;
    for (const int j : n.share(0, n)) {
      V size = 0;
      for (int i = 0; i < m; ++i) size = size + abs(by_u(i, j));
      for (int i = 0; i < n; ++i) size = size + abs(x(i, j));
      uses[j] = size, live = live | (size != 0) | (by_values[j] != 0);
    }
    live = n.anywhere(live);
    multiply<true, false>(y, v, x);
    multiply<true, false>(x, u, by_u);
    if (m > n) {  // the component orthogonal to u, divided by the singular values
      add_product(by_u, u, [&](int k, int j) { return -x(k, j); });
      by_u.fill([&](int i, int j) { return chain(by_u(i, j), 1 / values[j]); });
    } else {
      by_u.fill([](int, int) { return V(0); });
    }
    for (const int i : n.share(0, n)) {
      for (int j = 0; j < i; ++j) {
        const V of_u = 0.5 * (x(i, j) - x(j, i)), of_v = 0.5 * (y(i, j) - y(j, i));
        const V even = (of_u + of_v) / (values[j] - values[i]), odd = (of_u - of_v) / (values[j] + values[i]);
        const auto is_used = uses[i] + uses[j] != 0;
        x(i, j) = select(is_used, even + odd, 0), x(j, i) = select(is_used, even - odd, 0);
      }
      x(i, i) = by_values[i];
    }
    add_product(by_u, u, [&](int k, int j) { return x(k, j); });
    multiply<false, true>(u, by_u, v);
    u.keep(live);
    io.store(6, u.block(), u.at);
  }
};

using singular_algorithms = List<Svd, SvdBackward>;

}  // namespace gradops::kernels::matrices
