// Exponentials and logarithms.
#pragma once

#include "../math/exp.h"
#include "../math/log.h"
#include "rule.h"

namespace gradops::rules {

struct ExpFromOutput {
  static constexpr Info info{.name = "_exp_from_output", .output_of = "exp"};
  static constexpr bool slope_only = true;
  GRADOPS_FORMULA V slope(V y) { return y; }
  GRADOPS_SYMBOLIC E curvature(E) { return 1; }
};

// Saves its input: from an output that has underflowed, a large gradient times the slope could not be recovered.
struct Exp {
  static constexpr Info info{.name = "exp", .complex = true, .autocast = Autocast::kFloat32OnCuda, .in_place = true};
  GRADOPS_FORMULA V value(V x) { return math::exp(x); }
  GRADOPS_FORMULA V slope(V x) { return math::exp(x); }
  GRADOPS_FORMULA Far<V> far_slope(V x) { return math::far_exp(x); }
  GRADOPS_SYMBOLIC E curvature(E x) { return value_of<Exp>(x); }
};

struct Expm1 {
  static constexpr Info info{.name = "expm1", .complex = true, .autocast = Autocast::kFloat32OnCuda};
  GRADOPS_FORMULA V value(V x) { return math::expm1(x); }
  GRADOPS_FORMULA V slope(V x) { return math::exp(x); }
  GRADOPS_FORMULA Far<V> far_slope(V x) { return math::far_exp(x); }
  GRADOPS_SYMBOLIC E curvature(E x) { return value_of<Exp>(x); }
};

struct Log {
  static constexpr Info info{
      .name = "log", .complex = true, .autocast = Autocast::kFloat32OnCuda, .in_place = true, .algebraic = true};
  GRADOPS_FORMULA V value(V x) { return math::log(x); }
  GRADOPS_FORMULA V slope(V x) { return 1 / x; }
  GRADOPS_SYMBOLIC E curvature(E x) { return -slope_of<Log>(x) / x; }
};

struct Log2 {
  static constexpr Info info{.name = "log2", .complex = true, .autocast = Autocast::kFloat32OnCuda, .algebraic = true};
  GRADOPS_FORMULA V value(V x) { return math::log2(x); }
  GRADOPS_FORMULA V slope(V x) { return math::kLog2E / x; }
  GRADOPS_SYMBOLIC E curvature(E x) { return -slope_of<Log2>(x) / x; }
};

struct Log10 {
  static constexpr Info info{.name = "log10", .complex = true, .autocast = Autocast::kFloat32OnCuda, .algebraic = true};
  GRADOPS_FORMULA V value(V x) { return math::log10(x); }
  GRADOPS_FORMULA V slope(V x) { return math::kLog10E / x; }
  GRADOPS_SYMBOLIC E curvature(E x) { return -slope_of<Log10>(x) / x; }
};

struct Log1p {
  static constexpr Info info{.name = "log1p", .complex = true, .autocast = Autocast::kFloat32OnCuda, .algebraic = true};
  GRADOPS_FORMULA V value(V x) { return math::log1p(x); }
  GRADOPS_FORMULA V slope(V x) { return 1 / (1 + x); }
  GRADOPS_SYMBOLIC E curvature(E x) { return -slope_of<Log1p>(x) / (1 + x); }
};

struct Logaddexp {
  static constexpr Info info{.name = "logaddexp", .operands = {"x", "y"}, .complex = true, .cancels = true};
  // x - y, and 0 for equal infinities.
  GRADOPS_FORMULA math::Wide<V> gap(V x, V y) {
    const math::Wide<V> difference = math::exact_sum(x, -y);
    return {select(x == y, 0, difference.high), select(x == y, 0, difference.low)};
  }
  GRADOPS_FORMULA V value(V x, V y) { return max(x, y) + math::log1p_unit(math::decay(gap(x, y)).value()); }
  GRADOPS_FORMULA Partials<V> slope(V x, V y) {
    const V e = math::decay(gap(x, y)).value(), larger = 1 / (1 + e), smaller = e * larger;
    return {select(x < y, smaller, larger), select(x < y, larger, smaller)};
  }
  GRADOPS_PARTIAL Far<V> far_slope(V x, V y) { return math::far_exp(kOperand == 0 ? gap(x, y) : gap(y, x)); }
  GRADOPS_SYMBOLIC Hessian<E> curvature(E x, E y) {
    const E product = slope_of<Logaddexp, 0>(x, y) * slope_of<Logaddexp, 1>(x, y);
    return {product, -product, product};
  }
};

using exponential = Family<ExpFromOutput, Exp, Expm1, Log, Log2, Log10, Log1p, Logaddexp>;

}  // namespace gradops::rules
