// Determinants and their slopes. docs/linalg.md has the formulas.
#pragma once

#include "kernels/matrices/algorithms/lu.h"
#include "math/log.h"

namespace gradops::kernels::matrices {

// A product of pivots. The exponents are summed separately, so no partial product overflows.
template <class V> struct PivotProduct : math::Scaled<V> {
  Extremes<V> sizes;

  GRADOPS_INLINE explicit PivotProduct(V exponent) : math::Scaled<V>{1, exponent} {}

  // The k-th entry of U's diagonal, and the row that it came from.
  GRADOPS_INLINE void add(int64_t k, V entry, V pivot) {
    sizes.add(abs(entry));
    multiply(this->fraction, select(pivot == static_cast<double>(k + 1), 1, -1));
    multiply(entry, this->fraction);
  }

  // The operand `first` holds the factors, and the next one the pivots.
  template <class Io> GRADOPS_INLINE void add_all(int64_t n, Io& io, int first) {
    for (int64_t k = 0; k < n; ++k) {
      V pivot;
      io.load_integers(first + 1, k, 1, &pivot);
      add(k, load_entry<V>(io, first, k, k), pivot);
    }
  }

 private:
  GRADOPS_INLINE void multiply(V factor, V other) {
    const auto regular = (factor != 0) & math::is_finite(factor);
    const math::Scaled<V> parts = math::split(abs(factor));
    this->fraction = other * select(regular, flip_sign(parts.fraction, factor), factor);
    this->exponent = this->exponent + select(regular, parts.exponent, 0);
  }
};

// a, lu, pivots -> Result::store of the determinant. Over kLargestSize it only multiplies the pivots, unscaled.
template <class Result> struct OfDeterminant {
  GRADOPS_MATRIX_ALGORITHM run(S n, Io& io) {
    PivotProduct<V> product(0);
    product.add_all(n, io, 1);
    Result::store(product.fraction, product.exponent, io);
    if (n <= kLargestSize) correct<OfDeterminant, V>(n, io, ~product.sizes.are_level());
  }

  GRADOPS_FINISH(Factors& lu, Io& io) {
    PivotProduct<V> product(lu.scaling.total);
    for (int k = 0; k < lu.factors.n; ++k) product.add(k, lu.factors(k, k), lu.pivots[k]);
    Result::store(product.fraction, product.exponent, io);
  }
};

struct Value {
  template <class V, class Io> GRADOPS_INLINE static void store(V fraction, V exponent, Io& io) {
    store_number(io, 3, math::scale_far(fraction, exponent) + 0);  // + 0 turns -0 into 0
  }
};

struct LogAndSign {
  template <class V, class Io> GRADOPS_INLINE static void store(V fraction, V exponent, Io& io) {
    store_number(io, 3, fma(exponent, math::kLn2, math::log(abs(fraction))));
    store_number(io, 4, math::sign(fraction));
  }
};

using Determinant = OfDeterminant<Value>;
using LogDeterminant = OfDeterminant<LogAndSign>;

// lu, pivots -> the determinant's fraction and exponent
struct DeterminantParts : AnySize {
  GRADOPS_MATRIX_ALGORITHM run(S, Io& io) {
    PivotProduct<V> product(0);
    product.add_all(io.rows(0), io, 0);
    store_number(io, 2, product.fraction);
    store_number(io, 3, product.exponent);
  }
};

// Scales the columns and then the rows of an upper triangle by powers of two, to a largest entry near 1. Products of
// its entries then stay in range.
template <class V, class S> struct Balance {
  Vector<V, S> of_column, of_row;  // exponents
  V total = 0;

  GRADOPS_INLINE explicit Balance(Matrix<V, S>& u) : of_column(u.n, u.n), of_row(u.n, u.n) {
    for (const int j : u.n.share(0, u.n)) of_column[j] = scale(&u(0, j), S::pitch(u.n), j + 1);
    for (const int i : u.n.share(0, u.n)) of_row[i] = scale(&u(i, i), 1, u.n - i);
    for (int k = 0; k < u.n; ++k) total = total + of_column[k] + of_row[k];
  }
  GRADOPS_INLINE V cofactor(V scaled, int i, int j) const {
    return math::scale_far(scaled, total - of_row[i] - of_column[j]);
  }

 private:
  GRADOPS_INLINE static V scale(V* first, int step, int count) {
    V largest = 0;
    for (int k = 0; k < count; ++k) largest = max(abs(first[k * step]), largest);
    const V exponent = math::moderate_exponent(largest), factor = math::power_of_two(-exponent);
    for (int k = 0; k < count; ++k) first[k * step] = first[k * step] * factor;
    return exponent;
  }
};

// a, lu, pivots -> det(a) a^-T. The adjugate of U is found without dividing, so this holds for a singular a too.
struct Cofactors {
  GRADOPS_MATRIX_ALGORITHM run(S n, Io& io) {
    Lu<V, S> lu(n);
    lu.load(io, 1);
    finish_and_correct<Cofactors>(lu, io);
  }

  GRADOPS_FINISH(Factors& lu, Io& io) {
    const S n = lu.factors.n;
    auto& u = lu.factors;
    const Balance<V, S> balance(u);
    Vector<V, S> before(n, n), after(n, n);  // products of U's diagonal, the first with the sign of P
    V product = 1;
    for (int k = n - 1; k >= 0; product = product * u(k, k), --k) n.set(after[k], product);
    product = 1;
    for (int k = 0; k < n; ++k) product = select(lu.pivots[k] == k + 1, product, -product);
    for (int k = 0; k < n; product = product * u(k, k), ++k) n.set(before[k], product);
    Matrix<V, S> c(n);
    c.fill([](int i, int j) { return V(i == j); });
    for (const int j : n.share(0, n)) {
      for (int i = j - 1; i >= 0; --i) {  // U^-1 (i, j) times U's diagonal from i to j
        V sum = 0;
        for (int k = j; k > i; --k) sum = fma(sum, u(k, k), -u(i, k) * c(j, k));
        c(j, i) = sum;
      }
      for (int i = 0; i <= j; ++i) c(j, i) = balance.cofactor(c(j, i) * before[i] * after[j], j, i);
    }
    lu.undo_lower_transposed(c);
    if constexpr (kIsScaled<Factors>) {
      const Scaling<V, S>& by = lu.scaling;
      c.fill([&](int i, int j) { return math::scale_far(c(i, j), by.total - by.of_row[i] - by.of_column[j]); });
    }
    io.store(3, c.block(), c.at);
  }
};

// a, lu, pivots -> a^-T
struct InverseTranspose {
  GRADOPS_MATRIX_ALGORITHM run(S n, Io& io) {
    Lu<V, S> lu(n);
    lu.load(io, 1);
    finish_and_correct<InverseTranspose>(lu, io);
  }

  GRADOPS_FINISH(Factors& lu, Io& io) {
    Matrix<V, S> x(lu.factors.n);
    x.fill([](int i, int j) { return V(i == j); });
    lu.solve_transposed(x);
    io.store(3, x.block(), x.at);
  }
};

using determinant_algorithms = List<Determinant, LogDeterminant, DeterminantParts, Cofactors, InverseTranspose>;

}  // namespace gradops::kernels::matrices
