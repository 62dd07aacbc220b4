// The tails of the normal distribution.
#pragma once

#include "../math/normal.h"
#include "from_output.h"
#include "gaussian.h"

namespace gradops::rules {

struct Erfc {
  static constexpr Info info{.name = "erfc"};
  GRADOPS_FORMULA V value(V x) { return math::erfc(x); }
  GRADOPS_FORMULA V slope(V x) { return -Erf::slope(x); }
  GRADOPS_FORMULA Far<V> far_slope(V x) { return -Erf::far_slope(x); }
  GRADOPS_SYMBOLIC E curvature(E x) { return -Erf::curvature(x); }
};

struct ErfcxDerivative {
  static constexpr Info info{
      .name = "_erfcx_derivative", .parameters = {{"n", Parameter::kOrder}}, .has_half_kernels = false};
  static constexpr bool slope_only = true;
  GRADOPS_FORMULA V slope(V x, V n) { return math::erfcx_derivative(x, static_cast<int>(n.uniform()) + 1); }
  GRADOPS_SYMBOLIC E curvature(E x, E n) { return slope_of<ErfcxDerivative>(x, n + 1); }
};

struct Erfcx {
  static constexpr Info info{.name = "erfcx"};
  GRADOPS_FORMULA V value(V x) { return math::erfcx(x); }
  GRADOPS_FORMULA V slope(V x) { return math::erfcx_slope(x); }
  GRADOPS_FORMULA Far<V> far_slope(V x) {
    return Far<V>::choose(x < 0, 4 * Far(x) * math::far_exp(math::exact_product(x, x)),
                          -0.5 * math::kTwoOverRootPi / Far(x) / Far(x));
  }
  GRADOPS_SYMBOLIC E curvature(E x) { return slope_of<ErfcxDerivative>(x, 1.0); }
};

struct Ndtr {
  static constexpr Info info{.name = "ndtr"};
  GRADOPS_FORMULA V value(V x) { return math::ndtr(x); }
  GRADOPS_FORMULA V slope(V x) {
    return math::gaussian(min(V(math::kNormalLimit<V>), abs(x)), 0.5).times(math::kInverseRootTwoPi);
  }
  GRADOPS_FORMULA Far<V> far_slope(V x) {
    return math::kInverseRootTwoPi * math::far_exp(math::exact_product(-0.5 * x, x));
  }
  GRADOPS_SYMBOLIC E curvature(E x) { return -chain(slope_of<Ndtr>(x), x); }
};

struct LogNdtr {
  static constexpr Info info{.name = "log_ndtr"};
  GRADOPS_FORMULA V value(V x) { return math::log_ndtr(x); }
  GRADOPS_FORMULA V slope(V x) { return math::log_ndtr_slope(x); }
  GRADOPS_FORMULA Far<V> far_slope(V x) { return Far<V>::choose(x > 0, Ndtr::far_slope(x), Far(-x)); }
  // -s (x + s). On the left that sum cancels, but equals the logarithmic slope of erfcx(-x / sqrt(2)). Far out that
  // slope would underflow, and the series is exact: its next term is 6 / x^4.
  GRADOPS_SYMBOLIC E curvature(E x) {
    const E s = slope_of<LogNdtr>(x), z = select(x < 0, x, 0) * (-1 / math::kRoot2);
    const E sum = select(x < 0, slope_of<Erfcx>(z) / (-math::kRoot2 * value_of<Erfcx>(z)), x + s);
    return select(x < -1e5, 1 / x / x - 1, -chain(s, sum));
  }
};

struct Ndtri {
  static constexpr Info info{.name = "ndtri", .operands = {"p"}, .has_half_kernels = false};
  GRADOPS_FORMULA V value(V p) { return math::ndtri(p); }
  GRADOPS_FORMULA V slope(V p) { return math::ndtri_slope_ratio(math::ndtri_gap(p)) / math::ndtri_gap(p); }
  GRADOPS_FORMULA Far<V> far_slope(V p) { return math::far_ndtri_slope(p); }
  GRADOPS_SYMBOLIC E curvature(E p) {
    const E s = slope_of<Ndtri>(p);
    return value_of<Ndtri>(p) * s * s;
  }
};

struct NdtriFromOutput : FromOutput {
  static constexpr Info info{.name = "_ndtri_from_output", .output_of = "ndtri", .has_half_kernels = false};
  GRADOPS_FORMULA V slope(V y) {
    return math::gaussian_reciprocal(min(V(math::kNormalLimit<V>), abs(y)), 0.5).times(1 / math::kInverseRootTwoPi);
  }
  GRADOPS_SYMBOLIC E curvature(E y) { return y * slope_of<NdtriFromOutput>(y); }
};

using normal = Family<Erfc, ErfcxDerivative, Erfcx, Ndtr, LogNdtr, Ndtri, NdtriFromOutput>;

}  // namespace gradops::rules
