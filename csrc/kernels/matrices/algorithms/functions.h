// Functions of a symmetric matrix. The first two options name the function. docs/linalg.md has the formulas.
#pragma once

#include "kernels/matrices/algorithms/eigen.h"
#include "kernels/matrices/scalar_function.h"

namespace gradops::kernels::matrices {

template <class V, class Io> GRADOPS_INLINE ScalarFunction<V> function_of(Io& io) {
  return {static_cast<int>(io.option(0)), io.option(1)};
}

// a -> f(a), eigenvectors, eigenvalues. For kRoot the eigenvalues are those of f(a). The third option is the epsilon of
// the input's original type if that was a half type, and else 0.
struct SymmetricFunction {
  GRADOPS_MATRIX_ALGORITHM run(S n, Io& io) {
    const ScalarFunction<V> f = function_of<V>(io);
    Eigen<V, S> eigen(n);
    Vector<V, S> mapped(n, n);
    io.load(0, eigen.a.block(), eigen.a.at);
    eigen.compute(/*with_vectors=*/true);
    const V least = eigen.values[n - 1] * -rounding_of_eigenvalues(n, V::epsilon, io.option(2));
    for (const int i : n.share(0, n)) {
      V& x = eigen.values[i];
      if (!f.takes_negatives()) x = select((x < 0) & (x >= least), 0, x);
      mapped[i] = f(x);
      x = f.kind == kRoot ? mapped[i] : select(mapped[i] == mapped[i], x, math::kNan);
    }
    compose<V>(eigen.a, mapped, eigen.vectors);
    io.store(1, eigen.a.block(), eigen.a.at);
    io.store(2, eigen.vectors.block(0, /*transposed=*/true), eigen.vectors.at);
    io.store(3, column_of(n), eigen.values);
  }
};

// a, direction, vectors, values -> the derivative along the direction, which is also the gradient. `a` is not read.
struct FunctionSlope {
  static constexpr int kMatrices = 3;

  GRADOPS_MATRIX_ALGORITHM run(S n, Io& io) {
    const ScalarFunction<V> f = function_of<V>(io);
    Matrix<V, S> x(n), vectors(n), spare(n);
    Vector<V, S> values(n, n), mapped(n, n);
    io.load(1, x.block(), x.at);
    io.load(2, vectors.block(), vectors.at);
    io.load(3, column_of(n), values);
    const auto live = x.is_nonzero();
    for (const int i : n.share(0, n)) mapped[i] = f.prepared(values[i]);
    weigh(x, f.kind == kSkew ? -1 : 1, vectors, spare,
          [&](int i, int j) { return f.difference(values[i], mapped[i], values[j], mapped[j]); });
    x.keep(live);
    io.store(4, x.block(), x.at);
  }
};

// A vector of points -> the divided difference there. At one point that is the value.
struct DividedDifference : AnySize {
  static constexpr int kMostPoints = 8;

  GRADOPS_MATRIX_ALGORITHM run(S, Io& io) {
    const ScalarFunction<V> f = function_of<V>(io);
    const int count = static_cast<int>(io.rows(0));
    V points[kMostPoints], table[kMostPoints], spoil = 0;
    for (int k = 0; k < count; ++k) {
      V next = load_entry<V>(io, 0, k, 0);
      spoil = select(next == next, spoil, next);
      for (int j = 0; j < k; ++j) {
        const V own = points[j];
        points[j] = min(own, next), next = max(own, next);
      }
      points[k] = next;
    }
    for (int k = 0; k < count; ++k) table[k] = count == 1 ? f(points[k]) : f.prepared(points[k]);
    for (int k = 0; k + 1 < count; ++k) table[k] = f.difference(points[k], table[k], points[k + 1], table[k + 1]);
    for (int order = 2; order < count; ++order) {
      for (int k = 0; k + order < count; ++k) {
        const auto is_close = f.are_close(points[k], points[k + order], order);
        table[k] = (table[k + 1] - table[k]) / (points[k + order] - points[k]);
        if (any(is_close)) table[k] = select(is_close, f.template series<kMostPoints>(points + k, order), table[k]);
      }
    }
    store_number(io, 1, count > 0 ? table[0] + spoil : spoil);
  }
};

using functions_algorithms = List<SymmetricFunction, FunctionSlope, DividedDifference>;

}  // namespace gradops::kernels::matrices
