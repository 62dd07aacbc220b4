// The Bessel functions.
#pragma once

#include "../math/bessel.h"
#include "../math/log_bessel.h"
#include "rule.h"

namespace gradops::rules {

using math::ScaledBessel, math::Wave;

// The n-th derivative of I0 for kSign = 1, and of J0 for -1. That of I1 or J1 is the next one.
template <class Rule, int kSign> struct BesselDerivative {
  static constexpr bool slope_only = true;
  GRADOPS_FORMULA V slope(V x, V n) {
    const int order = static_cast<int>(n.uniform()) + 1;
    if constexpr (kSign < 0) return math::bessel_derivative(x, order, kSign);
    const V a = math::bessel_growth_argument(x);
    return math::exp_scaled(a).times(math::bessel_derivative(flip_sign(a, x), order, kSign));
  }
  GRADOPS_SYMBOLIC E curvature(E x, E n) { return slope_of<Rule>(x, n + 1); }
};

struct I0Derivative : BesselDerivative<I0Derivative, 1> {
  static constexpr Info info{
      .name = "_i0_derivative", .parameters = {{"n", Parameter::kOrder}}, .has_half_kernels = false};
};

struct J0Derivative : BesselDerivative<J0Derivative, -1> {
  static constexpr Info info{
      .name = "_j0_derivative", .parameters = {{"n", Parameter::kOrder}}, .has_half_kernels = false};
};

// The n-th derivative of i0e or i1e. At 0 the slope of |x| is taken to be 0, as by abs, which leaves that of I0 or I1.
// So log(i0e(x)) + |x| has the right derivatives there.
struct ScaledBesselDerivative {
  static constexpr Info info{.name = "_scaled_bessel_derivative",
                             .parameters = {{"n", Parameter::kOrder}, {"order", Parameter::kOrder}},
                             .has_half_kernels = false};
  static constexpr bool slope_only = true;
  GRADOPS_FORMULA V slope(V x, V n, V order) {
    const int times = static_cast<int>(n.uniform()) + 1, v = order.uniform() != 0;
    const V y = math::scaled_bessel_derivative(x, times, v);
    return (times + v) % 2 ? y * math::sign(x) : select(x == 0, math::bessel_derivative_at_zero(times + v, 1), y);
  }
  GRADOPS_SYMBOLIC E curvature(E x, E n, E order) { return slope_of<ScaledBesselDerivative>(x, n + 1, order); }
};

struct I1 {
  static constexpr Info info{.name = "i1", .has_half_kernels = false};
  GRADOPS_FORMULA V value(V x) {
    const V a = math::bessel_growth_argument(x);
    return flip_sign(math::exp_scaled(a).times(ScaledBessel(a).i1e()), x);
  }
  GRADOPS_FORMULA V slope(V x) {
    const V a = math::bessel_growth_argument(x);
    return math::exp_scaled(a).times(ScaledBessel(a).scaled_i1_slope());
  }
  GRADOPS_FORMULA Far<V> far_slope(V x) { return math::far_exp(abs(x)) * Far(ScaledBessel(x).scaled_i1_slope()); }
  GRADOPS_SYMBOLIC E curvature(E x) { return slope_of<I0Derivative>(x, 2.0); }
};

struct I0 {
  static constexpr Info info{.name = "i0", .has_half_kernels = false};
  GRADOPS_FORMULA V value(V x) {
    const V a = math::bessel_growth_argument(x);
    return max(V(1), math::exp_scaled(a).times(ScaledBessel(a).i0e()));
  }
  GRADOPS_FORMULA V slope(V x) { return I1::value(x); }
  GRADOPS_FORMULA Far<V> far_slope(V x) {
    return Far<V>::choose(abs(x) < 1, 0.5 * Far(x), math::far_exp(abs(x)) * Far(flip_sign(ScaledBessel(x).i1e(), x)));
  }
  GRADOPS_SYMBOLIC E curvature(E x) { return slope_of<I1>(x); }
};

struct I0e {
  static constexpr Info info{.name = "i0e", .has_half_kernels = false};
  GRADOPS_FORMULA V value(V x) { return min(V(1), ScaledBessel(x).i0e()); }
  GRADOPS_FORMULA V slope(V x) {
    const ScaledBessel at(x);
    return math::sign(x) * at.i0e_slope_over_w() * at.w;
  }
  GRADOPS_FORMULA Far<V> far_slope(V x) {
    const ScaledBessel at(x);
    return Far(math::sign(x) * at.i0e_slope_over_w()) * Far(at.w);
  }
  GRADOPS_SYMBOLIC E curvature(E x) { return slope_of<ScaledBesselDerivative>(x, 1.0, 0.0); }
};

struct I1e {
  static constexpr Info info{.name = "i1e", .has_half_kernels = false};
  GRADOPS_FORMULA V value(V x) { return flip_sign(ScaledBessel(x).i1e(), x); }
  GRADOPS_FORMULA V slope(V x) {
    const ScaledBessel at(x);
    return at.i1e_slope_over_w() * at.w;
  }
  GRADOPS_FORMULA Far<V> far_slope(V x) {
    const ScaledBessel at(x);
    return Far(at.i1e_slope_over_w()) * Far(at.w);
  }
  GRADOPS_SYMBOLIC E curvature(E x) { return slope_of<ScaledBesselDerivative>(x, 1.0, 1.0); }
};

struct BesselJ1 {
  static constexpr Info info{.name = "bessel_j1", .has_half_kernels = false};
  GRADOPS_FORMULA V value(V x) { return math::bessel_j<Wave::kJ1>(x); }
  GRADOPS_FORMULA V slope(V x) { return math::bessel_j<Wave::kJ1Slope>(x); }
  GRADOPS_SYMBOLIC E curvature(E x) { return -slope_of<J0Derivative>(x, 2.0); }
};

struct BesselJ0 {
  static constexpr Info info{.name = "bessel_j0", .has_half_kernels = false};
  GRADOPS_FORMULA V value(V x) { return math::bessel_j<Wave::kJ0>(x); }
  GRADOPS_FORMULA V slope(V x) { return -BesselJ1::value(x); }
  GRADOPS_FORMULA Far<V> far_slope(V x) { return only_where(abs(x) < 1, -0.5 * Far(x)); }
  GRADOPS_SYMBOLIC E curvature(E x) { return -slope_of<BesselJ1>(x); }
};

// Its slope is the second derivative of log_iv.
struct LogIvSlope {
  static constexpr Info info{
      .name = "_log_iv_slope", .parameters = {{"v", Parameter::kNonNegative}}, .has_half_kernels = false};
  static constexpr bool slope_only = true;
  GRADOPS_FORMULA V slope(V x, V v) { return math::log_iv_slopes(x, v).second; }
  GRADOPS_SYMBOLIC E curvature(E, E) { return E::unsupported("gradops.log_iv has derivatives up to the second order"); }
};

// Public as log_iv(v, x), in SciPy's order of arguments.
struct LogIv {
  static constexpr Info info{.name = "_log_iv",
                             .parameters = {{"v", Parameter::kNonNegative}},
                             .has_half_kernels = false,
                             .wide_parameter = true};
  GRADOPS_FORMULA V value(V x, V v, V v_rest = 0) { return math::log_iv(x, v, v_rest); }
  GRADOPS_FORMULA V slope(V x, V v, V = 0) { return math::log_iv_slopes(x, v).first; }
  // The slope is out of range only where x is far smaller than v.
  GRADOPS_FORMULA Far<V> far_slope(V x, V v, V = 0) { return only_where(x > 0, Far(v) / Far(x) + 0.5 * Far(x)); }
  GRADOPS_SYMBOLIC E curvature(E x, E v) { return slope_of<LogIvSlope>(x, v); }
};

using bessel =
    Family<I0Derivative, J0Derivative, ScaledBesselDerivative, I0, I1, I0e, I1e, BesselJ0, BesselJ1, LogIvSlope, LogIv>;

}  // namespace gradops::rules
