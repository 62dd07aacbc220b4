// Sums, products, quotients and signs.
#pragma once

#include "../math/fitted.h"
#include "../math/remainder.h"
#include "rule.h"

namespace gradops::rules {

struct Neg {
  static constexpr Info info{.name = "neg", .reads = {kNeither}, .complex = true, .in_place = true};
  GRADOPS_FORMULA V value(V x) { return -x; }
  GRADOPS_FORMULA V slope(V) { return -1; }
};

struct Abs {
  static constexpr Info info{.name = "abs", .complex = true, .in_place = true, .real_result = true};
  GRADOPS_FORMULA V value(V x) { return abs(x); }
  GRADOPS_FORMULA V slope(V x) { return math::sign(x); }
};

struct Add {
  static constexpr Info info{.name = "add",
                             .operands = {"x", "y"},
                             .parameters = {{"alpha", Parameter::kFactor, "1"}},
                             .reads = {kNeither, kNeither},
                             .complex = true,
                             .in_place = true};
  GRADOPS_FORMULA V value(V x, V y, V alpha) { return fma(alpha, y, x); }
  GRADOPS_FORMULA Partials<V> slope(V, V, V alpha) { return {1, alpha}; }
};

struct Sub {
  static constexpr Info info{.name = "sub",
                             .operands = {"x", "y"},
                             .parameters = {{"alpha", Parameter::kFactor, "1"}},
                             .reads = {kNeither, kNeither},
                             .complex = true,
                             .in_place = true};
  GRADOPS_FORMULA V value(V x, V y, V alpha) { return fma(-alpha, y, x); }
  GRADOPS_FORMULA Partials<V> slope(V, V, V alpha) { return {1, -alpha}; }
};

struct Mul {
  static constexpr Info info{
      .name = "mul", .operands = {"x", "y"}, .reads = {kY, kX}, .complex = true, .in_place = true};
  GRADOPS_FORMULA V value(V x, V y) { return x * y; }
  GRADOPS_FORMULA Partials<V> slope(V x, V y) { return {y, x}; }
  GRADOPS_SYMBOLIC Hessian<E> curvature(E, E) { return {0, 1, 0}; }
};

struct Div {
  static constexpr Info info{.name = "div",
                             .operands = {"x", "y"},
                             .reads = {kY, kBoth},
                             .complex = true,
                             .in_place = true,
                             .algebraic = true};
  GRADOPS_FORMULA V value(V x, V y) { return x / y; }
  // The gradient of x is not grad / y: both partials must share the rounding of 1 / y, to cancel exactly in x / x.
  GRADOPS_FORMULA Partials<V> slope(V x, V y) { return {1 / y, -(x / y) / y}; }
  GRADOPS_SYMBOLIC Hessian<E> curvature(E x, E y) {
    return {0, slope_of<Div, 1>(E(1), y), -2 * (slope_of<Div, 1>(x, y) / y)};
  }
};

struct Mod {
  static constexpr Info info{.name = "mod",
                             .operands = {"x", "y"},
                             .aliases = {"remainder"},
                             .reads = {kNeither, kBoth},
                             .slope_underflows = false};
  static constexpr bool needs_nonzero_integer_y = true;
  GRADOPS_FORMULA V value(V x, V y) { return math::floor_remainder(x, y); }
  GRADOPS_FORMULA Partials<V> slope(V x, V y) { return {1, -math::floor_quotient(x, y)}; }
  GRADOPS_PARTIAL Far<V> far_slope(V x, V y)
    requires(kOperand == 1)
  {
    return only_where(abs(x / y) > V::huge, -Far(x) / Far(y));
  }
  GRADOPS_INLINE static int64_t integer(int64_t x, int64_t y) {
    if (y == 0 || y == -1) return 0;  // both would trap
    const int64_t rest = x % y;
    return rest != 0 && (rest < 0) != (y < 0) ? rest + y : rest;
  }
};

struct Copysign {
  static constexpr Info info{.name = "copysign", .operands = {"x", "y"}, .reads = {kBoth, kNeither}, .selects = true};
  GRADOPS_FORMULA V value(V x, V y) { return copysign(x, y); }
  GRADOPS_FORMULA Partials<V> slope(V x, V y) { return {flip_sign(select(x == 0, 1, math::sign(x)), y), 0}; }
};

struct Rad2deg {
  static constexpr Info info{.name = "rad2deg", .aliases = {"degrees"}, .reads = {kNeither}};
  GRADOPS_FORMULA V value(V x) { return x * slope(x); }
  GRADOPS_FORMULA V slope(V) { return 180 / math::kPi; }
};

struct Deg2rad {
  static constexpr Info info{.name = "deg2rad", .aliases = {"radians"}, .reads = {kNeither}};
  GRADOPS_FORMULA V value(V x) { return x * slope(x); }
  GRADOPS_FORMULA V slope(V) { return math::kPi / 180; }
};

// The zero rule as an op: `chain` on symbols.
struct Times {
  static constexpr Info info{.name = "_times", .operands = {"x", "y"}, .reads = {kY, kX}, .selects = true};
  GRADOPS_FORMULA V value(V x, V y) { return select(x != 0, x * y, 0); }
  GRADOPS_FORMULA Partials<V> slope(V x, V y) { return {y, x}; }
  GRADOPS_SYMBOLIC Hessian<E> curvature(E, E) { return {0, 1, 0}; }
};

// A derivative that is zero. A plain zero would leave the graph, and the next derivative would raise.
struct Flat {
  static constexpr Info info{.name = "_flat", .selects = true};
  GRADOPS_FORMULA V value(V) { return 0; }
  GRADOPS_FORMULA V slope(V) { return 0; }
};

using arithmetic = Family<Neg, Abs, Add, Sub, Mul, Div, Mod, Copysign, Rad2deg, Deg2rad, Times, Flat>;
template <> inline constexpr bool kIsLight<arithmetic> = true;

}  // namespace gradops::rules
