// The kernels. Each reads and writes its operands, by number, through a back end's Io. docs/linalg.md has the formulas.
#pragma once

#include "linalg/matrix.h"
#include "math/log.h"

#define GRADOPS_ALGORITHM template <class V, class S, class Io> GRADOPS_INLINE static void

namespace gradops::linalg {

template <class V, class Io> GRADOPS_INLINE V load_entry(Io& io, int operand, int64_t row, int64_t column) {
  V entry;
  io.load(operand, {row, column, 1, 1}, &entry);
  return entry;
}

template <class V, class Io> GRADOPS_INLINE void store_number(Io& io, int operand, V number) {
  io.store(operand, {0, 0, 1, 1}, &number);
}

// Calls visit(first, count) for each run of columns that fits in a Matrix. One column, the usual case, gets code of
// its own, in which the count is a constant.
template <class S, class Visit> GRADOPS_INLINE void for_each_run(int64_t columns, Visit visit) {
  if (columns == 1) return visit(0, Size<1>{1});
  for (int64_t first = 0; first < columns; first += S::kCapacity) {
    visit(first, columns - first < S::kCapacity ? static_cast<int>(columns - first) : S::kCapacity);
  }
}

// For the algorithms that hold no matrix, and so take any size.
struct AnySize {};

// a -> lu, pivots, info
struct Factor {
  GRADOPS_ALGORITHM run(S n, Io& io) {
    Lu<V, S> lu(n);
    io.load(0, lu.factors.block(), lu.factors.at);
    store_number(io, 3, lu.factor());
    lu.store(io, 1);
  }
};

// a -> inverse, info
struct Invert {
  GRADOPS_ALGORITHM run(S n, Io& io) {
    Lu<V, S> lu(n);
    io.load(0, lu.factors.block(), lu.factors.at);
    store_number(io, 2, lu.factor());
    Matrix<V, S> x(n);
    x.fill([](int i, int j) { return V(i == j); });
    lu.solve(x);
    io.store(1, x.block(), x.at);
  }
};

// grad, inverse -> the gradient of a
struct InvertBackward {
  GRADOPS_ALGORITHM run(S n, Io& io) {
    Matrix<V, S> g(n), x(n), t(n);
    io.load(0, g.block(), g.at);
    io.load(1, x.block(), x.at);
    const auto live = g.is_nonzero();
    t.multiply([&](int i, int m) { return g(i, m); }, [&](int m, int j) { return x(j, m); });
    g.multiply([&](int i, int m) { return -x(m, i); }, [&](int m, int j) { return t(m, j); });
    g.keep(live);
    io.store(2, g.block(), g.at);
  }
};

// a, b -> x, lu, pivots, info
struct Solve {
  GRADOPS_ALGORITHM run(S n, Io& io) {
    Lu<V, S> lu(n);
    io.load(0, lu.factors.block(), lu.factors.at);
    store_number(io, 5, lu.factor());
    lu.store(io, 3);
    for_each_run<S>(io.columns(1), [&](int64_t first, auto columns) {
      Matrix<V, S> x(n, columns);
      io.load(1, x.block(first), x.at);
      lu.solve(x);
      io.store(2, x.block(first), x.at);
    });
  }
};

// lu, pivots, grad, x -> the gradients of a and b
struct SolveBackward {
  GRADOPS_ALGORITHM run(S n, Io& io) {
    Lu<V, S> lu(n);
    lu.load(io, 0);
    Matrix<V, S> by_a(n);
    by_a.fill([](int, int) { return V(0); });
    for_each_run<S>(io.columns(2), [&](int64_t first, auto columns) {
      Matrix<V, S> g(n, columns), x(n, columns);
      io.load(2, g.block(first), g.at);
      io.load(3, x.block(first), x.at);
      const auto live = g.is_nonzero();
      lu.solve_transposed(g);
      g.keep(live);
      x.keep(live);
      io.store(5, g.block(first), g.at);
      by_a.fill([&](int i, int j) {
        return add_products(by_a(i, j), 0, columns, [&](int m) { return -g(i, m); }, [&](int m) { return x(j, m); });
      });
    });
    io.store(4, by_a.block(), by_a.at);
  }
};

// a -> its lower factor, info. Only the lower triangle counts.
struct Cholesky {
  GRADOPS_ALGORITHM run(S n, Io& io) {
    Matrix<V, S> a(n);
    io.load(0, a.block(), a.at);
    V info = 0;
    for (int j = 0; j < n; ++j) {
      const auto reduced = [&](int i) {
        return add_products(a(i, j), 0, j, [&](int m) { return -a(i, m); }, [&](int m) { return a(j, m); });
      };
      const V pivot = reduced(j), inverse = 1 / (a(j, j) = sqrt(pivot));
      info = select(~(pivot > 0) & (info == 0), j + 1, info);
      for (int i = j + 1; i < n; ++i) {
        a(i, j) = reduced(i) * inverse;
        a(j, i) = 0;
      }
    }
    io.store(1, a.block(), a.at);
    if (any(info != 0)) {  // an overflow may end in NaN and is a failure, but a NaN in the input is none
      io.load(0, a.block(), a.at);
      for (int i = 0; i < n; ++i) {
        for (int j = 0; j <= i; ++j) info = select(a(i, j) == a(i, j), info, 0);
      }
    }
    store_number(io, 2, info);
  }
};

// grad, lower factor -> the symmetric gradient of a (Murray 2016, arXiv:1602.07527)
struct CholeskyBackward {
  GRADOPS_ALGORITHM run(S n, Io& io) {
    Matrix<V, S> g(n), l(n);
    io.load(0, g.block(), g.at);
    io.load(1, l.block(), l.at);
    const auto live = g.is_nonzero();
    for (int i = 0; i < n; ++i) {  // row i is not read again
      for (int j = 0; j <= i; ++j) {
        g(j, i) = g(i, j) =
            0.5 * add_products(V(0), i, n, [&](int m) { return l(m, i); }, [&](int m) { return g(m, j); });
      }
    }
    substitute<false, false>([&](int i, int j) { return l(j, i); }, g);
    // The second solve, from the right, needs only one triangle, and mirroring it makes the result exactly symmetric.
    for (int j = n - 1; j >= 0; --j) {
      const V inverse = 1 / l(j, j);
      for (int i = 0; i <= j; ++i) {
        g(j, i) = g(i, j) =
            inverse * add_products(g(i, j), j + 1, n, [&](int m) { return -g(i, m); }, [&](int m) { return l(m, j); });
      }
    }
    g.keep(live);
    io.store(2, g.block(), g.at);
  }
};

// The determinant from the operands a, lu and pivots. The exponents add up apart, so nothing overflows on the way.
template <class V, class Io> GRADOPS_INLINE math::Scaled<V> scaled_determinant(Io& io) {
  math::Scaled<V> product{1, 0};
  for (int64_t k = 0; k < io.columns(1); ++k) {
    const auto times = [&](V factor, V other) {
      const auto regular = (factor != 0) & math::is_finite(factor);
      const math::Scaled<V> parts = math::split(abs(factor));
      product = {other * select(regular, flip_sign(parts.fraction, factor), factor),
                 product.exponent + select(regular, parts.exponent, 0)};
    };
    times(product.fraction, select(load_entry<V>(io, 2, k, 0) == static_cast<double>(k + 1), 1, -1));
    times(load_entry<V>(io, 1, k, k), product.fraction);
  }
  return product;
}

// a, lu, pivots -> det
struct Determinant : AnySize {
  GRADOPS_ALGORITHM run(S, Io& io) {
    const auto [fraction, exponent] = scaled_determinant<V>(io);
    store_number(io, 3, math::scale_far(fraction, exponent) + 0);  // + 0 turns -0 into 0
  }
};

// a, lu, pivots -> log |det|, sign
struct LogDeterminant : AnySize {
  GRADOPS_ALGORITHM run(S, Io& io) {
    const auto [fraction, exponent] = scaled_determinant<V>(io);
    store_number(io, 3, fma(exponent, math::kLn2, math::log(abs(fraction))));
    store_number(io, 4, math::sign(fraction));
  }
};

// Scales the columns and then the rows of an upper triangle by powers of two, to a largest entry near 1. Products of
// its entries then stay in range.
template <class V, class S> struct Balance {
  V of_column[S::kCapacity], of_row[S::kCapacity], total = 0;  // exponents

  GRADOPS_INLINE explicit Balance(Matrix<V, S>& u) {
    for (int j = 0; j < u.n; ++j) of_column[j] = scale(&u(0, j), u.n, j + 1);
    for (int i = 0; i < u.n; ++i) of_row[i] = scale(&u(i, i), 1, u.n - i);
  }
  GRADOPS_INLINE V cofactor(V scaled, int i, int j) const {
    return math::scale_far(scaled, total - of_row[i] - of_column[j]);
  }

 private:
  GRADOPS_INLINE V scale(V* first, int step, int count) {
    V largest = 0;
    for (int k = 0; k < count; ++k) largest = max(abs(first[k * step]), largest);
    const V exponent = math::moderate_exponent(largest), factor = math::power_of_two(-exponent);
    for (int k = 0; k < count; ++k) first[k * step] = first[k * step] * factor;
    total = total + exponent;
    return exponent;
  }
};

// a, lu, pivots -> det(a) a^-T. The adjugate of U is found without dividing, so this holds for a singular a too.
struct Cofactors {
  GRADOPS_ALGORITHM run(S n, Io& io) {
    Lu<V, S> lu(n);
    lu.load(io, 1);
    auto& u = lu.factors;
    const Balance<V, S> balance(u);
    V before[S::kCapacity], after = 1;  // products of U's diagonal, the first with the sign of P
    before[0] = 1;
    for (int k = 0; k < n; ++k) before[0] = select(lu.pivots[k] == k + 1, before[0], -before[0]);
    for (int k = 1; k < n; ++k) before[k] = before[k - 1] * u(k - 1, k - 1);
    Matrix<V, S> c(n);
    c.fill([](int i, int j) { return V(i == j); });
    for (int j = n - 1; j >= 0; --j) {
      for (int i = j - 1; i >= 0; --i) {  // U^-1 (i, j) times U's diagonal from i to j
        V sum = 0;
        for (int k = j; k > i; --k) sum = fma(sum, u(k, k), -u(i, k) * c(j, k));
        c(j, i) = sum;
      }
      for (int i = 0; i <= j; ++i) c(j, i) = balance.cofactor(c(j, i) * before[i] * after, j, i);
      after = after * u(j, j);
    }
    lu.undo_lower_transposed(c);
    io.store(3, c.block(), c.at);
  }
};

// lu, pivots -> a^-T
struct InverseTranspose {
  GRADOPS_ALGORITHM run(S n, Io& io) {
    Lu<V, S> lu(n);
    lu.load(io, 0);
    Matrix<V, S> x(n);
    x.fill([](int i, int j) { return V(i == j); });
    lu.solve_transposed(x);
    io.store(2, x.block(), x.at);
  }
};

// x -> the sum of its diagonal, with the rounding errors summed too
struct Trace : AnySize {
  GRADOPS_ALGORITHM run(S, Io& io) {
    math::Wide<V> sum{0, 0};
    for (int64_t k = 0; k < io.rows(0) && k < io.columns(0); ++k)
      sum = sum + math::Wide<V>{load_entry<V>(io, 0, k, k), 0};
    store_number(io, 1, select(math::is_finite(sum.high), sum.high + sum.low, sum.high));
  }
};

// Exact products keep it accurate for nearly parallel vectors.
template <class V> GRADOPS_INLINE void cross(const V* x, const V* y, V* z) {
  GRADOPS_UNROLL
  for (int k = 0; k < 3; ++k) {
    const int i = (k + 1) % 3, j = (k + 2) % 3;
    const math::Wide<V> second = math::exact_product(x[j], y[i]);
    z[k] = fma(x[i], y[j], -second.high) - select(math::is_finite(second.high), second.low, 0);
  }
}

// x, y -> their cross product, all as columns
struct Cross : AnySize {
  GRADOPS_ALGORITHM run(S, Io& io) {
    const Block column{0, 0, 3, 1};
    V x[3], y[3], z[3];
    io.load(0, column, x);
    io.load(1, column, y);
    cross(x, y, z);
    io.store(2, column, z);
  }
};

// grad, x, y -> the gradients of x and y
struct CrossBackward : AnySize {
  GRADOPS_ALGORITHM run(S, Io& io) {
    Matrix<V, Size<3>> g({3}, 1), other({3}, 1), result({3}, 1);
    io.load(0, g.block(), g.at);
    const auto live = g.is_nonzero();
    GRADOPS_UNROLL
    for (int operand = 0; operand < 2; ++operand) {
      io.load(2 - operand, other.block(), other.at);
      operand == 0 ? cross(other.at, g.at, result.at) : cross(g.at, other.at, result.at);
      result.keep(live);
      io.store(3 + operand, result.block(), result.at);
    }
  }
};

// Calls Launch::run<Algorithm, Size, T>(plan, arguments...) for a plan's algorithm, size and type.
template <class Launch, class A, class T, class... Arguments>
void launch_sized(const Plan& plan, Arguments... arguments) {
  if constexpr (!std::is_base_of_v<AnySize, A>) {
    const int64_t n = plan.size();
    if (n == 2) return Launch::template run<A, Size<2>, T>(plan, arguments...);
    if (n == 3) return Launch::template run<A, Size<3>, T>(plan, arguments...);
    if (n == 4) return Launch::template run<A, Size<4>, T>(plan, arguments...);
    if (n <= 8) return Launch::template run<A, Size<8>, T>(plan, arguments...);
  }
  Launch::template run<A, Size<kLargestSize>, T>(plan, arguments...);
}

template <class Launch, class T, class... Arguments> void launch(const Plan& plan, Arguments... arguments) {
#define GRADOPS_CASE(name) \
  case Algorithm::k##name: \
    return launch_sized<Launch, name, T>(plan, arguments...);
  switch (plan.algorithm) { GRADOPS_FOR_EACH_ALGORITHM(GRADOPS_CASE) }
#undef GRADOPS_CASE
}

}  // namespace gradops::linalg
