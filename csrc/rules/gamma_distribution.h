// The Gamma distribution: its tails, its draws, and how they move with its shape.
#pragma once

#include "../math/incomplete_gamma.h"
#include "../math/random.h"
#include "exponential.h"
#include "gamma.h"

namespace gradops::rules {

struct OnlyFirstPartials {
  GRADOPS_EXPRESSION Hessian<E> curvature(E, E) {
    const E missing = E::unsupported(
        "gradops.gamma_implicit_grad has derivatives of the first order only. So gammainc, gammaincc and the "
        "distributions' draws have them up to the second order");
    return {missing, missing, missing};
  }
};

struct GammaImplicitGrad : OnlyFirstPartials {
  static constexpr Info info{.name = "gamma_implicit_grad", .operands = {"a", "x"}};
  // At x = 0 and at an infinite argument the formulas meet 0 * inf, so the limits are given.
  GRADOPS_FORMULA V with_limits(V a, V x, V inside, V at_zero, V at_infinity) {
    const auto zero = (x == 0) | ((a == math::kInfinity) & (x > 0) & (x < a));
    return select((a > 0) & zero, at_zero, select((a > 0) & (x == math::kInfinity) & (a < x), at_infinity, inside));
  }
  GRADOPS_FORMULA V value(V a, V x) {
    return with_limits<V>(a, x, math::quantile_slopes(math::gamma_point(a, x)).of_x, 0, math::kInfinity);
  }
  GRADOPS_FORMULA Partials<V> slope(V a, V x) {
    const auto partials = math::quantile_curvatures(math::gamma_point(a, x));
    return {with_limits<V>(a, x, partials.by_shape, 0, -math::trigamma(a)),
            with_limits<V>(a, x, partials.by_x, select(x == 0, math::kInfinity, 0), 0)};
  }
};

// The same for log x: d log(x) / da.
struct LogGammaImplicitGrad : OnlyFirstPartials {
  static constexpr Info info{.name = "_log_gamma_implicit_grad", .operands = {"a", "log_x"}};
  GRADOPS_FORMULA V value(V a, V log_x) { return math::quantile_slopes(math::gamma_point_at_log(a, log_x)).of_log_x; }
  GRADOPS_FORMULA Partials<V> slope(V a, V log_x) {
    const auto partials = math::quantile_curvatures(math::gamma_point_at_log(a, log_x));
    return {partials.log_by_shape, partials.log_by_log_x};
  }
};

// log |dP/da|. The second derivative in a comes from this, because its other forms cancel for small shapes.
struct LogShapeSlope : OnlyFirstPartials {
  static constexpr Info info{.name = "_log_gammainc_shape_slope", .operands = {"a", "x"}};
  static constexpr bool slope_only = true;
  GRADOPS_FORMULA Partials<V> slope(V a, V x) {
    const auto partials = math::log_shape_slope_partials(a, x);
    return {partials.by_shape, partials.by_x};
  }
};

// P for kSign = 1, and Q for -1.
template <class Rule, int kSign> struct GammaTail {
  GRADOPS_FORMULA V value(V a, V x) {
    const auto tails = math::gamma_tails(a, x);
    return kSign > 0 ? tails.lower : tails.upper;
  }
  GRADOPS_FORMULA Partials<V> slope(V a, V x) {
    const auto slopes = math::lower_gamma_slopes(a, x);
    return {kSign * slopes.by_shape, kSign * slopes.by_x};
  }
  GRADOPS_EXPRESSION Hessian<E> curvature(E a, E x) {
    const E density = slope_of<Rule, 1>(a, x), log_slope = value_of<Log>(x) - value_of<Digamma>(a);
    return {chain(slope_of<Rule, 0>(a, x), slope_of<LogShapeSlope, 0>(a, x)), chain(density, log_slope),
            chain(density, chain(a - 1, 1 / x) - 1)};
  }
};

struct Gammainc : GammaTail<Gammainc, 1> {
  static constexpr Info info{.name = "gammainc", .operands = {"a", "x"}};
};

struct Gammaincc : GammaTail<Gammaincc, -1> {
  static constexpr Info info{.name = "gammaincc", .operands = {"a", "x"}};
};

// The draw, or its logarithm, that belongs to a counter. It has no gradient; a Path gives it one.
struct GammaDraw {
  static constexpr Info info{.name = "_gamma_draw",
                             .operands = {"a", "counter"},
                             .parameters = {{"space", Parameter::kChoice, nullptr, {"linear", "log"}}},
                             .reads = {kNeither, kNeither}};
  GRADOPS_FORMULA V value(V a, V counter, V space) {
    if constexpr (V::is_single) {
      return math::kNan;  // only a double holds a counter, and that promotes the shape
    } else {
      const auto [base, log_factor] = math::draw_gamma(a, counter);
      return space.uniform() == 0 ? base * math::exp(log_factor)
                                  : select(a == 0, -math::kInfinity, math::log(base) + log_factor);
    }
  }
  GRADOPS_FORMULA Partials<V> slope(V, V, V) { return {0, 0}; }
};

// A constant draw, as a function of the shape at a fixed quantile: it follows d draw / da = Slope(a, draw).
template <class Slope> struct Path {
  GRADOPS_FORMULA V value(V, V draw) { return draw; }
  GRADOPS_FORMULA Partials<V> slope(V a, V draw) { return {Slope::value(a, draw), 0}; }
  GRADOPS_EXPRESSION Hessian<E> curvature(E a, E draw) {
    return {slope_of<Slope, 0>(a, draw) + chain(value_of<Slope>(a, draw), slope_of<Slope, 1>(a, draw)), 0, 0};
  }
};

struct GammaPath : Path<GammaImplicitGrad> {
  static constexpr Info info{.name = "_gamma_path", .operands = {"a", "x"}};
};

struct LogGammaPath : Path<LogGammaImplicitGrad> {
  static constexpr Info info{.name = "_log_gamma_path", .operands = {"a", "log_x"}};
};

using gamma_distribution = Family<GammaImplicitGrad, LogGammaImplicitGrad, LogShapeSlope, Gammainc, Gammaincc,
                                  GammaDraw, GammaPath, LogGammaPath>;

}  // namespace gradops::rules
