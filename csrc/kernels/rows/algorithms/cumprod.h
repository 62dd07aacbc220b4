// Running products, and the linear recurrences that their derivatives are. Each number keeps its exponent apart, so a
// partial product may leave the range of its type and come back.
#pragma once

#include "kernels/rows/algorithm.h"

namespace gradops::kernels::rows {

// A fraction within a factor of sqrt(2) of 1, unless it is 0 or not finite. The exponent of 0 loses every comparison.
template <class V> GRADOPS_INLINE math::Scaled<V> normalised(V fraction, V exponent) {
  const auto is_usual = (fraction != 0) & math::is_finite(fraction);
  const math::Scaled<V> parts = math::split(select(is_usual, abs(fraction), 1));
  return {select(is_usual, copysign(parts.fraction, fraction), fraction),
          select(fraction == 0, -0x1p60, exponent + parts.exponent)};
}

template <class V> GRADOPS_INLINE V value_of(math::Scaled<V> x) { return math::scale_far(x.fraction, x.exponent); }

template <class V> struct RunningProduct {
  math::Scaled<V> product;

  GRADOPS_INLINE static RunningProduct empty() { return {{1, 0}}; }
  GRADOPS_INLINE static RunningProduct of(Entry<V> at) { return {normalised(at.first, V(0))}; }
  GRADOPS_INLINE friend RunningProduct join(RunningProduct a, RunningProduct b) {
    return {normalised(a.product.fraction * b.product.fraction, a.product.exponent + b.product.exponent)};
  }
};

struct Cumprod : Scanning {
  GRADOPS_ROW_ALGORITHM run(Io& io) {
    io.template scan<false>([](Entry<V> at) { return RunningProduct<V>::of(at); },
                            [](RunningProduct<V> run, Entry<V>) { return values(value_of(run.product)); });
  }
};

// x -> the fractions and the exponents
struct ScaledCumprod : Scanning {
  GRADOPS_ROW_ALGORITHM run(Io& io) {
    io.template scan<false>(
        [](Entry<V> at) { return RunningProduct<V>::of(at); },
        [](RunningProduct<V> run, Entry<V>) { return values(run.product.fraction, run.product.exponent); });
  }
};

// The map from h to factor h + term.
template <class V> struct AffineMap {
  RunningProduct<V> factor;
  math::Scaled<V> term;

  GRADOPS_INLINE static AffineMap empty() { return {RunningProduct<V>::empty(), normalised(V(0), V(0))}; }
  GRADOPS_INLINE friend AffineMap join(AffineMap a, AffineMap b) {
    const V carried = chain(a.term.fraction, b.factor.product.fraction);
    const V exponent = a.term.exponent + b.factor.product.exponent, top = max(exponent, b.term.exponent);
    // 2^-100 of the larger term is lost in any type.
    const auto aligned = [=](V fraction, V own) { return math::scale(fraction, max(own - top, V(-100))); };
    return {join(a.factor, b.factor), normalised(aligned(carried, exponent) + aligned(b.term.fraction, b.term.exponent), top)};
  }
};

// a, and the fractions and exponents of b -> those of h, for h[i] = a[i] h[i - 1] + b[i], or h[i + 1] if backwards
template <bool kBackwards> struct Recurrence : Scanning {
  GRADOPS_ROW_ALGORITHM run(Io& io) {
    io.template scan<kBackwards>(
        [](Entry<V> at) { return AffineMap<V>{RunningProduct<V>::of(at), normalised(at.second, at.third)}; },
        [](AffineMap<V> run, Entry<V>) { return values(run.term.fraction, run.term.exponent); });
  }
};

using cumprod_algorithms = List<Cumprod, ScaledCumprod, Recurrence<false>, Recurrence<true>>;

}  // namespace gradops::kernels::rows
