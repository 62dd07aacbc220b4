// The Gamma distribution: its tails, its draws, and how they move with its shape.
#pragma once

#include "../math/incomplete_gamma.h"
#include "../math/random.h"
#include "exponential.h"
#include "gamma.h"

namespace gradops::rules {

struct OnlyFirstPartials {
  GRADOPS_SYMBOLIC Hessian<E> curvature(E, E) {
    const E missing = E::unsupported(
        "gradops.gamma_implicit_grad has derivatives of the first order only. So gammainc, gammaincc, gammaincinv and "
        "the distributions' draws have them up to the second order");
    return {missing, missing, missing};
  }
};

struct GammaImplicitGrad : OnlyFirstPartials {
  static constexpr Info info{.name = "gamma_implicit_grad", .operands = {"a", "x"}, .has_half_kernels = false};
  // At x = 0 and at an infinite argument the formulas meet 0 * inf, so the limits are given.
  GRADOPS_FORMULA V with_limits(V a, V x, V inside, V at_zero, V at_infinity) {
    const auto zero = (x == 0) | ((a == math::kInfinity) & (x > 0) & (x < a));
    return select((a > 0) & zero, at_zero, select((a > 0) & (x == math::kInfinity) & (a < x), at_infinity, inside));
  }
  GRADOPS_FORMULA V value(V a, V x) {
    return with_limits<V>(a, x, math::quantile_slopes(math::gamma_point(a, x)).of_x, 0, math::kInfinity);
  }
  GRADOPS_FORMULA Far<V> far_value(V a, V x) {
    const auto point = math::gamma_point(a, x);
    return only_where(x > 0, Far(math::quantile_slopes(point.raised()).of_log_x) * Far(x) * Far(point.growth()));
  }
  GRADOPS_FORMULA Partials<V> slope(V a, V x) {
    const auto partials = math::quantile_curvatures(math::gamma_point(a, x));
    return {with_limits<V>(a, x, partials.by_shape, 0, -math::trigamma(a)),
            with_limits<V>(a, x, partials.by_x, select(x == 0, math::kInfinity, 0), 0)};
  }
  GRADOPS_PARTIAL Far<V> far_slope(V a, V x) {
    const auto point = math::gamma_point(a, x);
    const auto partials = math::quantile_curvatures(point.raised());
    const Far<V> growth = point.growth();
    const Far<V> by_shape = Far<V>::choose(x < 1, Far(partials.log_by_shape) * Far(x), Far(partials.by_shape));
    if constexpr (kOperand == 0) return only_where(x > 0, by_shape * growth * growth);
    // Where the shape was raised, the partial in x overflows only below this x. Far above, `growth` scales only a part.
    return only_where((x > 0) & ((x < math::by_type<V>(0x1p11, 0x1p26)) | (point.growth() == 1)),
                      Far(partials.by_x) * growth);
  }
};

// The same for log x: d log(x) / da.
struct LogGammaImplicitGrad : OnlyFirstPartials {
  static constexpr Info info{.name = "_log_gamma_implicit_grad", .operands = {"a", "log_x"}, .has_half_kernels = false};
  GRADOPS_FORMULA V value(V a, V log_x) { return math::quantile_slopes(math::gamma_point_at_log(a, log_x)).of_log_x; }
  GRADOPS_FORMULA Far<V> far_value(V a, V log_x) {
    const auto point =
        math::gamma_point_at_log(a, log_x);  // the slope is -log(x) / a once log(x) dwarfs digamma(a + 1)
    const Far<V> raised = Far(math::quantile_slopes(point.raised()).of_log_x) * Far(point.growth());
    return Far<V>::choose(log_x < -1e3 / V::epsilon, Far(-log_x) / Far(a), raised);
  }
  GRADOPS_FORMULA Partials<V> slope(V a, V log_x) {
    const auto partials = math::quantile_curvatures(math::gamma_point_at_log(a, log_x));
    return {partials.log_by_shape, partials.log_by_log_x};
  }
};

// log |dP/da|. The second derivative in a comes from this, because its other forms cancel for small shapes.
struct LogShapeSlope : OnlyFirstPartials {
  static constexpr Info info{.name = "_log_gammainc_shape_slope", .operands = {"a", "x"}, .has_half_kernels = false};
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
  GRADOPS_PARTIAL Far<V> far_slope(V a, V x) {
    const auto slopes = math::scaled_gamma_slopes(a, x);
    return only_where((a > 0) & (x > 0), kSign * Far(kOperand == 0 ? slopes.by_shape : slopes.by_x));
  }
  GRADOPS_SYMBOLIC Hessian<E> curvature(E a, E x) {
    const E density = slope_of<Rule, 1>(a, x), log_slope = value_of<Log>(x) - value_of<Digamma>(a);
    return {chain(slope_of<Rule, 0>(a, x), slope_of<LogShapeSlope, 0>(a, x)), chain(density, log_slope),
            chain(density, chain(a - 1, 1 / x) - 1)};
  }
};

struct Gammainc : GammaTail<Gammainc, 1> {
  static constexpr Info info{.name = "gammainc", .operands = {"a", "x"}, .has_half_kernels = false};
};

struct Gammaincc : GammaTail<Gammaincc, -1> {
  static constexpr Info info{.name = "gammaincc", .operands = {"a", "x"}, .has_half_kernels = false};
};

// The draw, or its logarithm, for a random counter. It has no gradient; Path below adds one.
template <class V> GRADOPS_INLINE V gamma_draw(V a, V counter, V high, V space) {
  const auto [base, log_factor] = math::draw_gamma(a, counter, high);
  return space.uniform() == 0 ? base * math::exp(log_factor)
                              : select(a == 0, -math::kInfinity, math::log(base) + log_factor);
}

struct GammaDraw {
  static constexpr Info info{.name = "_gamma_draw",
                             .operands = {"a", "counter"},
                             .parameters = {{"space", Parameter::kChoice, nullptr, {"linear", "log"}}},
                             .reads = {kNeither, kNeither},
                             .has_half_kernels = false};
  GRADOPS_FORMULA V value(V a, V counter, V space) {
    if constexpr (V::is_single)
      return math::kNan;  // unreachable: the counter is a double, which promotes the shape
    else
      return gamma_draw<V>(a, counter, 0, space);
  }
  GRADOPS_FORMULA Partials<V> slope(V, V, V) { return {0, 0}; }
};

// The same in float32, in which most GPUs are many times faster.
struct SingleGammaDraw {
  static constexpr Info info{.name = "_single_gamma_draw",
                             .operands = {"a", "low", "high"},
                             .parameters = {GammaDraw::info.parameters[0]},
                             .reads = {kNeither, kNeither, kNeither},
                             .has_half_kernels = false};
  GRADOPS_FORMULA V value(V a, V low, V high, V space) {
    if constexpr (V::is_single)
      return gamma_draw(a, low, high, space);
    else
      return math::kNan;
  }
  GRADOPS_FORMULA ThreePartials<V> slope(V, V, V, V) { return {0, 0, 0}; }
};

// Returns the draw unchanged, with the derivative d draw / da = Slope(a, draw), which holds its quantile fixed.
// torch's samplers accept the shape 0, for which the derivative is 0.
template <class Slope> struct Path {
  GRADOPS_FORMULA V value(V, V draw) { return draw; }
  GRADOPS_FORMULA Partials<V> slope(V a, V draw) { return {select(a == 0, 0, Slope::value(a, draw)), 0}; }
  GRADOPS_PARTIAL Far<V> far_slope(V a, V draw)
    requires(kOperand == 0)
  {
    return only_where(a > 0, Slope::far_value(a, draw));
  }
  GRADOPS_SYMBOLIC Hessian<E> curvature(E a, E draw) {
    const E change = slope_of<Slope, 0>(a, draw) + chain(value_of<Slope>(a, draw), slope_of<Slope, 1>(a, draw));
    return {select(a == 0, 0, change), 0, 0};
  }
};

struct GammaPath : Path<GammaImplicitGrad> {
  static constexpr Info info{.name = "_gamma_path", .operands = {"a", "x"}, .has_half_kernels = false};
};

struct LogGammaPath : Path<LogGammaImplicitGrad> {
  static constexpr Info info{.name = "_log_gamma_path", .operands = {"a", "log_x"}, .has_half_kernels = false};
};

using gamma_distribution = Family<GammaImplicitGrad, LogGammaImplicitGrad, LogShapeSlope, Gammainc, Gammaincc,
                                  GammaDraw, GammaPath, LogGammaPath, SingleGammaDraw>;

}  // namespace gradops::rules
