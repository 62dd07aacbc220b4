// Running products, and the linear recurrences that their derivatives are. Each number keeps its exponent apart, so a
// partial product may leave the range of its type and come back.
#pragma once

#include "kernels/rows/algorithm.h"

namespace gradops::kernels::rows {

// fraction 2^exponent. The fraction has twice the precision, or n products would lose sqrt(n) ulps. Its high part is
// within a factor of sqrt(2) of 1, unless it is 0 or not finite. The exponent of 0 loses every comparison.
template <class V> struct RunningProduct {
  static constexpr bool kIsCompensated = true;
  math::Wide<V> fraction;
  V exponent;

  GRADOPS_INLINE static RunningProduct of(math::Wide<V> x, V exponent) {
    const auto is_usual = (x.high != 0) & math::is_finite(x.high);
    const math::Scaled<V> parts = math::split(select(is_usual, abs(x.high), 1));
    return {{select(is_usual, copysign(parts.fraction, x.high), x.high),
             select(is_usual, math::scale(x.low, -parts.exponent), 0)},
            select(x.high == 0, -0x1p60, exponent + parts.exponent)};
  }
  GRADOPS_INLINE static RunningProduct of(V x, V exponent = 0) {
    const RunningProduct number = of({x, 0}, exponent);
    return {{number.fraction.high, 0}, number.exponent};
  }
  GRADOPS_INLINE static RunningProduct empty() { return {{1, 0}, 0}; }
  GRADOPS_INLINE friend RunningProduct join(RunningProduct a, RunningProduct b) {
    return of(a.fraction * b.fraction, a.exponent + b.exponent);
  }

  // The sum would lose the sign of a zero.
  GRADOPS_INLINE V rounded() const { return copysign(fraction.high + fraction.low, fraction.high); }
};

struct Cumprod : Scanning {
  GRADOPS_ROW_ALGORITHM run(Io& io) {
    io.template scan<false>(
        [](Entry<V> at) { return RunningProduct<V>::of(at.first); },
        [](RunningProduct<V> run, Entry<V>) { return values(math::scale_far(run.rounded(), run.exponent)); });
  }
};

// x -> the fractions and the exponents
struct ScaledCumprod : Scanning {
  GRADOPS_ROW_ALGORITHM run(Io& io) {
    io.template scan<false>([](Entry<V> at) { return RunningProduct<V>::of(at.first); },
                            [](RunningProduct<V> run, Entry<V>) { return values(run.rounded(), run.exponent); });
  }
};

// The sum of grad y, and a bound on its error from underflow, in units of the smallest subnormal number.
template <class V> struct RunningDot {
  static constexpr bool kIsCompensated = true;
  math::Wide<V> sum;
  V error;

  GRADOPS_INLINE static RunningDot empty() { return {{0, 0}, 0}; }
  GRADOPS_INLINE friend RunningDot join(RunningDot a, RunningDot b) { return {a.sum + b.sum, a.error + b.error}; }
};

// x, grad, y -> the gradient as the sum of the later grad y, over x. It takes a quarter of the time of the recurrence.
// It is not finite wherever it may be off by more than an ulp and more than the smallest normal number.
struct CumprodByQuotient : Scanning {
  GRADOPS_ROW_ALGORITHM run(Io& io) {
    io.template scan<true>(
        [](Entry<V> at) {
          return RunningDot<V>{{chain(at.second, at.third), 0}, select(at.second != 0, abs(at.second) + 1, 0)};
        },
        [](RunningDot<V> run, Entry<V> at) {
          const V sum = run.sum.high + run.sum.low;
          const auto is_right = (run.error * V::tiny <= abs(sum)) | (run.error * V::epsilon <= abs(at.first));
          return values(select(run.error == 0, 0, select(is_right, sum / at.first, math::kNan)));
        });
  }
};

// The map from h to factor h + term.
template <class V> struct AffineMap {
  static constexpr bool kIsCompensated = true;
  RunningProduct<V> factor, term;

  GRADOPS_INLINE static AffineMap empty() { return {RunningProduct<V>::empty(), RunningProduct<V>::of(V(0))}; }
  GRADOPS_INLINE friend AffineMap join(AffineMap a, AffineMap b) {
    const math::Wide<V> carried =
        choose(a.term.fraction.high != 0, a.term.fraction * b.factor.fraction, {0, 0});  // the zero rule
    const V exponent = a.term.exponent + b.factor.exponent, top = max(exponent, b.term.exponent);
    // 2^-70 of the larger term is lost in any type, and the low parts stay normal.
    const auto share = [=](V own) { return math::power_of_two(max(own - top, V(-70))); };
    const auto aligned = [](math::Wide<V> x, V by) { return math::Wide<V>{x.high * by, x.low * by}; };
    const math::Wide<V> sum = aligned(carried, share(exponent)) + aligned(b.term.fraction, share(b.term.exponent));
    // After a cancellation the low part may be the larger one.
    const V low = select(math::is_finite(sum.high), sum.low, 0);
    return {join(a.factor, b.factor), RunningProduct<V>::of(math::exact_ordered_sum(sum.high, low), top)};
  }
};

// a, and the fractions and exponents of b -> those of h, for h[i] = a[i] h[i - 1] + b[i], or h[i + 1] if backwards
template <bool kBackwards> struct Recurrence : Scanning {
  GRADOPS_ROW_ALGORITHM run(Io& io) {
    io.template scan<kBackwards>(
        [](Entry<V> at) {
          return AffineMap<V>{RunningProduct<V>::of(at.first), RunningProduct<V>::of(at.second, at.third)};
        },
        [](AffineMap<V> run, Entry<V>) { return values(run.term.rounded(), run.term.exponent); });
  }
};

using cumprod_algorithms = List<Cumprod, CumprodByQuotient, ScaledCumprod, Recurrence<false>, Recurrence<true>>;

}  // namespace gradops::kernels::rows
