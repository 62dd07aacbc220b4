// Trigonometric functions and their inverses.
#pragma once

#include "../math/inverse_root.h"
#include "../math/inverse_trig.h"
#include "../math/plane.h"
#include "../math/sinc.h"
#include "rule.h"

namespace gradops::rules {

struct Sin {
  static constexpr Info info{.name = "sin", .complex = true};
  GRADOPS_FORMULA V value(V x) { return math::sin(x); }
  GRADOPS_FORMULA V slope(V x) { return math::cos(x); }
  GRADOPS_SYMBOLIC E curvature(E x) { return -value_of<Sin>(x); }
};

struct Cos {
  static constexpr Info info{.name = "cos", .complex = true};
  GRADOPS_FORMULA V value(V x) { return math::cos(x); }
  GRADOPS_FORMULA V slope(V x) { return -math::sin(x); }
  GRADOPS_SYMBOLIC E curvature(E x) { return -value_of<Cos>(x); }
};

struct Tan {
  static constexpr Info info{.name = "tan", .complex = true, .autocast = Autocast::kFloat32OnCuda};
  GRADOPS_FORMULA V value(V x) { return math::tan(x); }
  GRADOPS_FORMULA V slope(V x) { return math::sec_squared(x); }
  GRADOPS_SYMBOLIC E curvature(E x) { return 2 * value_of<Tan>(x) * slope_of<Tan>(x); }
};

struct Asin {
  static constexpr Info info{
      .name = "asin", .aliases = {"arcsin"}, .complex = true, .autocast = Autocast::kFloat32OnCuda};
  GRADOPS_FORMULA V value(V x) { return math::asin(x); }
  GRADOPS_FORMULA V slope(V x) { return math::inverse_root(fma(-x, x, 1)); }
  GRADOPS_SYMBOLIC E curvature(E x) {
    const E s = slope_of<Asin>(x);
    return x * s * s * s;
  }
};

struct Acos {
  static constexpr Info info{
      .name = "acos", .aliases = {"arccos"}, .complex = true, .autocast = Autocast::kFloat32OnCuda};
  GRADOPS_FORMULA V value(V x) { return math::acos(x); }
  GRADOPS_FORMULA V slope(V x) { return -Asin::slope(x); }
  GRADOPS_SYMBOLIC E curvature(E x) { return -Asin::curvature(x); }
};

struct Atan {
  static constexpr Info info{
      .name = "atan", .aliases = {"arctan"}, .complex = true, .in_place = true, .algebraic = true};
  GRADOPS_FORMULA V value(V x) { return math::atan(x); }
  GRADOPS_FORMULA V slope(V x) { return 1 / fma(x, x, 1); }  // x^2 overflows only where this is subnormal
  GRADOPS_SYMBOLIC E curvature(E x) {
    const E s = slope_of<Atan>(x);
    return -2 * chain(s, x) * s;
  }
};

struct Atan2 {
  static constexpr Info info{.name = "atan2",
                             .operands = {"y", "x"},
                             .aliases = {"arctan2"},
                             .autocast = Autocast::kWidestOnCuda,
                             .in_place = true,
                             .crowds_registers = true};
  GRADOPS_FORMULA V value(V y, V x) { return math::atan2(y, x); }
  GRADOPS_FORMULA Partials<V> slope(V y, V x) {
    const auto inverted = math::over_length<2, V>({x, y});
    return {inverted.x, -inverted.y};
  }
  GRADOPS_PARTIAL Far<V> far_slope(V y, V x) {
    return Far(kOperand == 0 ? x : -y) / (Far(x) * Far(x) + Far(y) * Far(y));
  }
  GRADOPS_SYMBOLIC Hessian<E> curvature(E y, E x) {
    const E by_y = slope_of<Atan2, 0>(y, x), by_x = slope_of<Atan2, 1>(y, x), product = 2 * by_y * by_x;
    return {product, (by_x - by_y) * (by_x + by_y), -product};
  }
};

// The phase of a real number, which is a step.
struct Angle {
  static constexpr Info info{.name = "angle", .operands = {"z"}, .complex = true, .real_result = true};
  GRADOPS_FORMULA V value(V z) { return select(z < 0, math::kPi, select(z == z, 0, z)); }
  GRADOPS_FORMULA V slope(V) { return 0; }
};

struct BesselRatio {
  static constexpr Info info{
      .name = "_bessel_ratio", .parameters = {{"n", Parameter::kOrder}}, .has_half_kernels = false};
  GRADOPS_FORMULA V value(V x, V n) { return math::bessel_ratio(x, static_cast<int>(n.uniform())); }
  GRADOPS_FORMULA V slope(V x, V n) {
    return -math::kPi * math::kPi * (value(x, n + 1) * math::clamp(x, -V::huge, V::huge));
  }
  GRADOPS_SYMBOLIC E curvature(E x, E n) {
    return -math::kPi * math::kPi * (value_of<BesselRatio>(x, n + 1) + chain(slope_of<BesselRatio>(x, n + 1), x));
  }
};

struct Sinc {
  static constexpr Info info{.name = "sinc", .complex = true, .cancels = true};
  GRADOPS_FORMULA V value(V x) { return math::sinc(x); }
  GRADOPS_FORMULA V slope(V x) { return math::sinc_slope(x); }
  GRADOPS_FORMULA Far<V> far_slope(V x) {
    const Far<V> near_zero = -math::kPi * math::kPi / 3 * Far(x);  // a huge x is an even integer, so cos(pi x) = 1
    return Far<V>::choose(abs(x) < 0.5, near_zero, only_where(abs(x) > 4 / V::epsilon, 1 / Far(x)));
  }
  // Away from 0 the differential equation is cheaper, and its terms do not underflow.
  GRADOPS_SYMBOLIC E curvature(E x) {
    const E is_near = x * x < 1, far = select(is_near, 1, x);
    return select(is_near, BesselRatio::curvature(x, E(0)),
                  -math::kPi * math::kPi * value_of<Sinc>(far) - 2 * slope_of<Sinc>(far) / far);
  }
};

using trigonometric = Family<Sin, Cos, Tan, Asin, Acos, Atan, Atan2, Angle, BesselRatio, Sinc>;

}  // namespace gradops::rules
