// Euclidean distances and their derivatives. docs/ops.md has the formulas. An algorithm reaches its operands
// through a back end's Io, which knows the task:
//   row(), plan()            its row, and the sizes;
//   number(k, row, column)   one entry, for all lanes. address(k, row, column) points to it;
//   load(k, row), store(k, row, y)   the entries in the lanes' columns;
//   padded(k, row)           their address, in a padded operand whose columns are neighbours.
#pragma once

#include "kernels/pairs/plan.h"
#include "kernels/rows/folds.h"
#include "kernels/rows/squares.h"

namespace gradops::kernels::pairs {

// The sum of term(m) over the coordinates. As in row ops, each block of 16 terms is added to a compensated total.
template <class V, class AddTerm> GRADOPS_INLINE V sum_over(int64_t depth, AddTerm add_term) {
  math::Wide<V> total{0, 0};
  for (int64_t first = 0; first < depth; first += 16) {
    V part = 0;
    for (int64_t m = first; m < first + 16 && m < depth; ++m) part = add_term(m, part);
    if (depth <= 16) return part;
    total = rows::Sum::add(total, part);
  }
  return rows::Sum::result(total);
}

// A matrix product gives d^2 = a^2 + b^2 - 2 a.b with an error of a few ulp of a^2 + b^2, where a and b are the
// distances from a centre. A pair is far if that is at most four times d^2, and nothing overflowed or underflowed.
template <class V> GRADOPS_INLINE typename V::Mask is_far(V square, V squares) {
  return (4 * square > squares) & ~rows::Rescaling<V>(square).is_needed;
}

// Operands: x, y transposed and padded, and the output. Optionally also the norms and the dot products of the centred x
// and y. With those, y may be omitted, which gives NaN for the pairs that are not far.
struct Distances {
  template <class V, class Io> GRADOPS_INLINE static void run(const Io& io) {
    const int64_t i = io.row();
    V known = 0;
    auto is_known = known != 0;
    if (io.plan().operands[3].data) {
      const V a = io.number(3, i, 0), b = io.load(4, 0), squares = fma(a, a, b * b);
      known = fma(io.load(5, i), -2, squares);
      is_known = is_far(known, squares);
      if (all(is_known) || !io.plan().operands[1].data)
        return io.store(2, i, sqrt(select(is_known, known, math::kNan)));
    }
    const auto squares_of = [&](auto scaled) {
      return sum_over<V>(io.plan().depth, [&](int64_t m, V sum) {
        const V difference = scaled(io.number(0, i, m) - V::load(io.padded(1, m)));
        return fma(difference, difference, sum);
      });
    };
    const V plain = select(is_known, known, squares_of([](V x) { return x; }));
    const rows::Rescaling<V> again(plain);
    if (!any(again.is_needed)) return io.store(2, i, sqrt(plain));
    const V scaled = squares_of([=](V x) { return x * again.scale; });
    io.store(2, i, sqrt(select(again.is_needed, scaled, plain)) * again.inverse_scale);
  }
};

// grad, distances -> grad / distance, or 0 at distance 0. If the norms and a second output follow, far pairs' weights
// go there, and the others to the first. A weight that overflows or underflows becomes NaN, and counts as near. Below a
// distance of 2^20 underflow is harmless: the error that it causes in the gradient is subnormal too.
struct Weights {
  template <class V, class Io> GRADOPS_INLINE static void run(const Io& io) {
    const int64_t i = io.row();
    const V grad = io.load(0, i), distance = io.load(1, i);
    const V quotient = grad / select(distance == 0, math::kInfinity, distance);
    const auto is_lost = (abs(quotient) > V::huge) | ((abs(quotient) < V::tiny) & (distance > 0x1p20));
    const V weight = select(grad != 0, select(is_lost, math::kNan, quotient), 0);
    if (!io.plan().operands[3].data) return io.store(2, i, weight);
    const V a = io.number(3, i, 0), b = io.load(4, 0);
    const auto far = is_far(distance * distance, fma(a, a, b * b)) & (weight == weight);
    io.store(2, i, select(far, 0, weight));
    io.store(5, i, select(far, weight, 0));
  }
};

// Adds the sum over i of weights(i, j) (y(j) - x(i)) to the output, for the lanes' points y(j). Operands: the weights;
// x, y and the output transposed and padded; grad; the distances. The points must be finite. Each task row takes a
// range of the i, and owns `depth` output rows for its sums, and as many for their rounding errors.
struct Pulls {
  template <class V, class Io> GRADOPS_INLINE static void run(const Io& io) {
    constexpr int kTile = V::lanes == 1 ? 16 : 8;  // a GPU has more registers, and slower access to the sums
    static_assert(kPadding % kTile == 0);
    const PairPlan& plan = io.plan();
    const int64_t share = ((plan.others + plan.rows - 1) / plan.rows + kTile - 1) / kTile * kTile;
    for (int64_t first = io.row() * share; first < (io.row() + 1) * share && first < plan.others; first += kTile) {
      V weights[kTile];
      auto pulls = V(0) != 0, is_lost = pulls;
      GRADOPS_ALWAYS_UNROLL
      for (int k = 0; k < kTile; ++k) {
        weights[k] = first + k < plan.others ? io.load(0, first + k) : V(0);
        pulls = pulls | (weights[k] != 0), is_lost = is_lost | (weights[k] != weights[k]);
      }
      if (!any(pulls)) continue;
      if (any(is_lost)) [[unlikely]] {
        add_lost<V>(io, first, kTile);
        GRADOPS_ALWAYS_UNROLL
        for (int k = 0; k < kTile; ++k) weights[k] = select(weights[k] == weights[k], weights[k], 0);
      }
      for (int64_t m = 0; m < plan.depth; ++m) {
        const V own = V::load(io.padded(2, m));
        const auto* others = io.address(1, m, first);
        V sum = 0;
        GRADOPS_ALWAYS_UNROLL
        for (int k = 0; k < kTile; ++k) sum = fma(weights[k], own - V(others[k]), sum);
        add(io, m, sum);
      }
    }
  }

 private:
  template <class V, class Io> GRADOPS_INLINE static void add(const Io& io, int64_t m, V term) {
    auto *const sum = io.padded(3, 2 * io.row() * io.plan().depth + m), *const error = io.padded(
                                                                            3,
                                                                            (2 * io.row() + 1) * io.plan().depth + m);
    const math::Wide<V> total = math::exact_sum(V::load(sum), term);
    total.high.store(sum);
    (V::load(error) + total.low).store(error);
  }

  // Adds grad times the unit vector, for the pairs whose weight was out of range (NaN).
  template <class V, class Io> GRADOPS_INLINE static void add_lost(const Io& io, int64_t first, int count) {
    GRADOPS_NO_UNROLL
    for (int64_t i = first; i < first + count && i < io.plan().others; ++i) {
      const V weight = io.load(0, i), grad = io.load(4, i), distance = io.load(5, i);
      GRADOPS_NO_UNROLL
      for (int64_t m = 0; m < io.plan().depth && any(weight != weight); ++m)
        add(io, m, select(weight == weight, 0, grad * ((V::load(io.padded(2, m)) - io.number(1, m, i)) / distance)));
    }
  }
};

// (x(i) - y(j)) . (dx(i) - dy(j)), under the zero rule. Takes x, y, the output, dx and dy, with y and dy transposed and
// padded.
struct Products {
  template <class V, class Io> GRADOPS_INLINE static void run(const Io& io) {
    const int64_t i = io.row();
    io.store(2, i, sum_over<V>(io.plan().depth, [&](int64_t m, V sum) {
               const V change = io.number(3, i, m) - V::load(io.padded(4, m));
               return select(change != 0, fma(change, io.number(0, i, m) - V::load(io.padded(1, m)), sum), sum);
             }));
  }
};

// kMakesFinite zeroes non-finite coordinates: their weights are NaN or 0, and 0 times them must not give NaN.
template <bool kMakesFinite> struct Copy {
  template <class V, class Io> GRADOPS_INLINE static void run(const Io& io) {
    const V x = io.load(0, io.row());
    io.store(1, io.row(), kMakesFinite ? select(math::is_finite(x), x, 0) : x);
  }
};

// Adds up the partial sums of Pulls and their rounding errors. plan.others is the number of parts.
struct Join {
  template <class V, class Io> GRADOPS_INLINE static void run(const Io& io) {
    const int64_t m = io.row(), depth = io.plan().rows;
    math::Wide<V> total{0, 0};
    for (int64_t part = 0; part < io.plan().others; ++part) {
      total = rows::Sum::add(total, V::load(io.padded(0, 2 * part * depth + m)));
      total.low = total.low + V::load(io.padded(0, (2 * part + 1) * depth + m));
    }
    io.store(1, m, rows::Sum::result(total));
  }
};

// Calls Launch::run<Algorithm, T>(plan, arguments...) for a plan's algorithm and type.
template <class Launch, class... Arguments> void launch(const PairPlan& plan, const Arguments&... arguments) {
  const auto run = [&]<class Algorithm>(Algorithm) {
    plan.is_double ? Launch::template run<Algorithm, double>(plan, arguments...)
                   : Launch::template run<Algorithm, float>(plan, arguments...);
  };
  if (plan.algorithm == PairPlan::kDistances) return run(Distances{});
  if (plan.algorithm == PairPlan::kWeights) return run(Weights{});
  if (plan.algorithm == PairPlan::kCopy) return run(Copy<false>{});
  if (plan.algorithm == PairPlan::kFiniteCopy) return run(Copy<true>{});
  if (plan.algorithm == PairPlan::kJoin) return run(Join{});
  plan.algorithm == PairPlan::kPulls ? run(Pulls{}) : run(Products{});
}

}  // namespace gradops::kernels::pairs
