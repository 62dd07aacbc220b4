// The quantiles of the Gamma distribution, and the distribution functions and quantiles of the Beta and Student's t.
#pragma once

#include "../math/inverse_beta.h"
#include "../math/inverse_gamma.h"
#include "../math/student_quantile.h"
#include "evaluate.h"
#include "gamma_distribution.h"
#include "log_space.h"

namespace gradops::rules {

template <class V> GRADOPS_INLINE typename V::Mask is_shape(V a) { return (a > 0) & math::is_finite(a); }
template <class V> GRADOPS_INLINE typename V::Mask is_inside_unit(V p) { return (p > 0) & (p < 1); }

// Selects the values at p = 0, at p = 1 and in between. NaN for invalid shapes, or for a p outside [0, 1].
template <class V> GRADOPS_INLINE V on_unit(typename V::Mask is_valid, V p, V inside, V at_zero, V at_one) {
  return select(is_valid & (p >= 0) & (p <= 1), select(p == 0, at_zero, select(p == 1, at_one, inside)), math::kNan);
}

// The density at the end of the support that the shape a governs. `at_one` is its value for a = 1.
template <class V> GRADOPS_INLINE V edge_density(V a, V at_one) {
  return select(a < 1, math::kInfinity, select(a == 1, at_one, 0));
}

// These rules are too long to be steps of a fused kernel, and so are always called as ops. On a GPU they would take
// all registers from the other steps, and Inductor would repeat their work for each partial.
struct StandsAlone {
  static constexpr bool stands_alone = true;
};

struct Gammaincinv : StandsAlone {
  static constexpr Info info{.name = "gammaincinv", .operands = {"a", "p"}, .has_half_kernels = false};
  GRADOPS_FORMULA V value(V a, V p) {
    return on_unit<V>(is_shape(a), p, math::gamma_quantile(a, p).point.value(), 0, math::kInfinity);
  }
  template <class V> GRADOPS_OUTLINE static Partials<Far<V>> far_partials(V a, V p) {
    const auto [x, stretch] = math::gamma_quantile(a, p);
    const math::GammaPoint<V> point{a, x.value(), {x.exponent, math::log(x.fraction)}};
    const auto slopes = math::quantile_slopes(point.raised());
    const Far<V> by_shape = Far<V>::choose(point.x < 1, Far(slopes.of_log_x) * x, Far(slopes.of_x));
    return {by_shape * Far(point.growth()), x * stretch};
  }
  GRADOPS_FORMULA Partials<V> slope(V a, V p) {
    const auto [by_shape, by_p] = far_partials(a, p);
    return {on_unit<V>(is_shape(a), p, by_shape.value(), 0, math::kInfinity),
            on_unit<V>(is_shape(a), p, by_p.value(), 1 / edge_density<V>(a, 1), math::kInfinity)};
  }
  GRADOPS_PARTIAL Far<V> far_slope(V a, V p) {
    return only_where(is_shape(a) & is_inside_unit(p), partial<kOperand>(far_partials(a, p)));
  }
  // A tiny x may have underflowed, so there use the derivatives of (p gamma(a + 1))^(1 / a), which equals x to an ulp.
  GRADOPS_SYMBOLIC Hessian<E> curvature(E a, E p) {
    const E x = value_of<Gammaincinv>(a, p), by_p = slope_of<Gammaincinv, 1>(a, p), is_tiny = (x < 1e-20) * (p > 0);
    const E log_by_a = (value_of<Digamma>(a + 1) - (value_of<Log>(p) + value_of<Lgamma>(a + 1)) / a) / a;
    const E twice_by_a = log_by_a + (value_of<Trigamma>(a + 1) / log_by_a - 2) / a;
    return {select(is_tiny, chain(twice_by_a, slope_of<Gammaincinv, 0>(a, p)), GammaPath::curvature(a, x).xx),
            select(is_tiny, chain(log_by_a - 1 / a, by_p), chain(by_p, slope_of<GammaImplicitGrad, 1>(a, x))),
            select(is_tiny, chain((1 - a) / a / p, by_p), chain(by_p, by_p - chain(a - 1, by_p / x)))};
  }
};

struct Betainc : StandsAlone {
  static constexpr Info info{.name = "betainc", .operands = {"a", "b", "x"}, .has_half_kernels = false};
  GRADOPS_FORMULA V value(V a, V b, V x) {
    const auto is_valid = is_shape(a) & is_shape(b);
    const auto tail = math::beta_tail<false>(a, b, math::BetaPoint(x), is_valid & is_inside_unit(x));
    return on_unit<V>(is_valid, x, math::lower_tail(tail), 0, 1);
  }
  template <class V> GRADOPS_OUTLINE static ThreePartials<Far<V>> far_partials(V a, V b, V x) {
    const math::BetaPoint point(x);
    const auto [by_a, by_b, by_u] = math::beta_slopes(a, b, point, is_shape(a) & is_shape(b) & is_inside_unit(x));
    return {by_a, by_b, by_u / point.x_times_y()};
  }
  GRADOPS_FORMULA ThreePartials<V> slope(V a, V b, V x) {
    const auto is_valid = is_shape(a) & is_shape(b);
    const auto [by_a, by_b, by_x] = far_partials(a, b, x);
    return {on_unit<V>(is_valid, x, by_a.value(), 0, 0), on_unit<V>(is_valid, x, by_b.value(), 0, 0),
            on_unit<V>(is_valid, x, by_x.value(), edge_density(a, b), edge_density(b, a))};
  }
  GRADOPS_PARTIAL Far<V> far_slope(V a, V b, V x) {
    return only_where(is_shape(a) & is_shape(b) & is_inside_unit(x), partial<kOperand>(far_partials(a, b, x)));
  }
  // The partials of the density's logarithm.
  GRADOPS_SYMBOLIC ThreePartials<E> log_density_slopes(E a, E b, E x) {
    return {value_of<Log>(x) - slope_of<Lbeta, 0>(a, b), value_of<Log1p>(-x) - slope_of<Lbeta, 1>(a, b),
            chain(a - 1, 1 / x) - chain(b - 1, 1 / (1 - x))};
  }
  GRADOPS_SYMBOLIC HessianOfThree<E> curvature(E a, E b, E x) {
    const E missing = E::unsupported("gradops.betainc has no second derivative in its shapes alone");
    const E density = slope_of<Betainc, 2>(a, b, x);
    const auto [by_a, by_b, by_x] = log_density_slopes(a, b, x);
    return {missing, missing, chain(density, by_a), missing, chain(density, by_b), chain(density, by_x)};
  }
};

struct Betaincinv : StandsAlone {
  static constexpr Info info{.name = "betaincinv", .operands = {"a", "b", "p"}, .has_half_kernels = false};
  GRADOPS_FORMULA V value(V a, V b, V p) {
    const auto is_valid = is_shape(a) & is_shape(b);
    const Far<V> odds = math::beta_quantile(a, b, p, is_valid & is_inside_unit(p)).point;
    return on_unit<V>(is_valid, p, math::BetaPoint(odds).x(), 0, 1);
  }
  template <class V> GRADOPS_OUTLINE static ThreePartials<Far<V>> far_partials(V a, V b, V p) {
    const auto inside = is_shape(a) & is_shape(b) & is_inside_unit(p);
    const math::Quantile<V> found = math::beta_quantile(a, b, p, inside);
    const auto [by_a, by_b, by_p] = math::beta_quantile_slopes(a, b, p, found, inside);
    const Far<V> by_u = math::BetaPoint(found.point).x_times_y();
    return {by_a * by_u, by_b * by_u, by_p * by_u};
  }
  GRADOPS_FORMULA ThreePartials<V> slope(V a, V b, V p) {
    const auto is_valid = is_shape(a) & is_shape(b);
    const auto [by_a, by_b, by_p] = far_partials(a, b, p);
    return {on_unit<V>(is_valid, p, by_a.value(), 0, 0), on_unit<V>(is_valid, p, by_b.value(), 0, 0),
            on_unit<V>(is_valid, p, by_p.value(), 1 / edge_density(a, b), 1 / edge_density(b, a))};
  }
  GRADOPS_PARTIAL Far<V> far_slope(V a, V b, V p) {
    return only_where(is_shape(a) & is_shape(b) & is_inside_unit(p), partial<kOperand>(far_partials(a, b, p)));
  }
  // Second derivatives would have to use the rounded x, which near 1 has lost the digits of 1 - x that they need.
  GRADOPS_SYMBOLIC HessianOfThree<E> curvature(E, E, E) {
    const E missing = E::unsupported("gradops.betaincinv has derivatives of the first order only");
    return {missing, missing, missing, missing, missing, missing};
  }
};

// Twice the tail beyond t is the Beta(df / 2, 1/2) distribution function at the odds df / t^2. Rounding that to an x
// would lose a tail's digits, and the slope at t = 0.
struct StudentT : StandsAlone {
  // Beyond 1 / epsilon^2 the distribution is normal.
  GRADOPS_FORMULA V limited(V df) { return min(V(1 / V::epsilon / V::epsilon), df); }
  // Half of a subnormal df would be rounded. At fixed odds, a tiny shape only scales the density.
  GRADOPS_FORMULA V shape(V df) { return 0.5 * max(V(2 * V::tiny), limited(df)); }
  // |t|, with 0 replaced by the smallest normal number, and infinity by the largest.
  GRADOPS_FORMULA V size_of(V t) { return select(t == 0, V::tiny, min(V(V::huge), abs(t))); }
  GRADOPS_FORMULA math::BetaPoint<V> point(V df, V t) {
    return math::BetaPoint(Far(limited(df)) / Far(size_of(t)) / Far(size_of(t)));
  }
  GRADOPS_SYMBOLIC E log_density_slope(E df, E t) { return -(1 + 1 / df) * t / (1 + t / df * t); }
  GRADOPS_SYMBOLIC E missing() {
    return E::unsupported("gradops: the cdf and icdf of StudentT have derivatives of the first order only in df");
  }
};

struct StudentTCdf : StudentT {
  static constexpr Info info{.name = "_student_t_cdf", .operands = {"df", "t"}, .has_half_kernels = false};
  GRADOPS_FORMULA V value(V df, V t) {
    const auto is_valid = (df > 0) & (t == t);
    const V both = math::lower_tail(math::beta_tail<false>(shape(df), V(0.5), point(df, t), is_valid));
    const V tail = select(math::is_finite(t), 0.5 * both, 0);
    return select(is_valid, select(t < 0, tail, 1 - tail), math::kNan);
  }
  template <class V> GRADOPS_OUTLINE static Partials<Far<V>> far_partials(V df, V t) {
    const math::BetaPoint<V> at = point(df, t);
    const auto [by_a, by_b, by_u] = math::beta_slopes<V>(shape(df), 0.5, at, (df > 0) & (t == t));
    const Far<V> per_df = by_u / Far(2 * shape(df));
    const Far<V> by_log_t = Far<V>::choose(df < 2 * V::tiny, per_df * Far(df), by_u);
    const auto series = math::student_quantile_slope(df, limited(df), at);
    const Far<V> of_tail = Far<V>::choose(series.serves, by_log_t * series.of_log_t, 0.25 * by_a + 0.5 * per_df);
    return {Far(-math::sign(t)) * of_tail, by_log_t / Far(size_of(t))};
  }
  GRADOPS_FORMULA Partials<V> slope(V df, V t) {
    const auto is_valid = (df > 0) & (t == t), inside = is_valid & math::is_finite(t);
    const auto [by_df, density] = far_partials(df, t);
    const V at_end = select(is_valid, 0, math::kNan);
    return {select(inside, by_df.value(), at_end), select(inside, density.value(), at_end)};
  }
  GRADOPS_PARTIAL Far<V> far_slope(V df, V t) { return only_where(df > 0, partial<kOperand>(far_partials(df, t))); }
  GRADOPS_SYMBOLIC Hessian<E> curvature(E df, E t) {
    return {missing<E>(), missing<E>(), chain(slope_of<StudentTCdf, 1>(df, t), log_density_slope(df, t))};
  }
};

struct StudentTIcdf : StudentT {
  static constexpr Info info{.name = "_student_t_icdf", .operands = {"df", "p"}, .has_half_kernels = false};
  // The search needs a probability under 1, so at the median it gets the next float below 1.
  GRADOPS_FORMULA V both_tails(V p) { return min(V(1 - V::epsilon / 2), 2 * min(p, 1 - p)); }
  GRADOPS_FORMULA math::Quantile<V> search(V df, V p) {
    return math::beta_quantile<V>(shape(df), 0.5, both_tails(p), (df > 0) & is_inside_unit(p));
  }
  GRADOPS_FORMULA V value(V df, V p) {
    const V size = sqrt(Far(limited(df)) / search(df, p).point).value();
    return on_unit<V>(df > 0, p, select(p == 0.5, 0, math::sign(p - 0.5) * size), -math::kInfinity, math::kInfinity);
  }
  template <class V> GRADOPS_OUTLINE static Partials<Far<V>> far_partials(V df, V p) {
    const math::Quantile<V> found = search(df, p);
    const auto [by_a, by_b, by_p] =
        math::beta_quantile_slopes<V>(shape(df), 0.5, both_tails(p), found, (df > 0) & is_inside_unit(p));
    const Far<V> size = sqrt(Far(limited(df)) / found.point);
    const auto series = math::student_quantile_slope(df, limited(df), math::BetaPoint(found.point));
    const Far<V> of_log_t = Far<V>::choose(series.serves, series.of_log_t, 0.5 / Far(2 * shape(df)) + -0.25 * by_a);
    Partials<Far<V>> y{Far(math::sign(p - 0.5)) * (size * of_log_t), size * by_p};
    // That substitute for the median lies epsilon / df peak widths away, and the density changes by the square of that.
    if (const auto apart = (p == 0.5) & (df * df < V::epsilon); any(apart)) {
      y.y = Far<V>::choose(apart, 1 / StudentTCdf::far_partials(df, V(0)).y, y.y);
    }
    return y;
  }
  GRADOPS_FORMULA Partials<V> slope(V df, V p) {
    const auto [by_df, by_p] = far_partials(df, p);
    return {on_unit<V>(df > 0, p, by_df.value(), 0, 0),
            on_unit<V>(df > 0, p, by_p.value(), math::kInfinity, math::kInfinity)};
  }
  GRADOPS_PARTIAL Far<V> far_slope(V df, V p) {
    return only_where((df > 0) & is_inside_unit(p), partial<kOperand>(far_partials(df, p)));
  }
  GRADOPS_SYMBOLIC Hessian<E> curvature(E df, E p) {
    const E by_p = slope_of<StudentTIcdf, 1>(df, p);
    return {missing<E>(), missing<E>(), -log_density_slope(df, value_of<StudentTIcdf>(df, p)) * by_p * by_p};
  }
};

using quantiles = Family<Gammaincinv, Betainc, Betaincinv, StudentTCdf, StudentTIcdf>;

}  // namespace gradops::rules
