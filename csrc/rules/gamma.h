// The gamma function and its logarithmic derivatives.
#pragma once

#include "../math/polygamma.h"
#include "rule.h"

namespace gradops::rules {

// Public as polygamma(n, x), in torch's order of arguments.
struct Polygamma {
  static constexpr Info info{.name = "_polygamma", .parameters = {{"n", Parameter::kOrder}}, .has_half_kernels = false};
  GRADOPS_FORMULA V value(V x, V n) { return math::polygamma(x, static_cast<int>(n.uniform())); }
  GRADOPS_FORMULA V slope(V x, V n) { return value(x, n + 1); }
  GRADOPS_FORMULA Far<V> far_slope(V x, V n) { return math::far_polygamma(x, static_cast<int>(n.uniform()) + 1); }
  GRADOPS_SYMBOLIC E curvature(E x, E n) { return slope_of<Polygamma>(x, n + 1); }
};

struct Trigamma {
  static constexpr Info info{.name = "trigamma"};
  GRADOPS_FORMULA V value(V x) { return math::trigamma(x); }
  GRADOPS_FORMULA V slope(V x) { return math::polygamma(x, 2); }
  GRADOPS_FORMULA Far<V> far_slope(V x) { return math::far_polygamma(x, 2); }
  GRADOPS_SYMBOLIC E curvature(E x) { return value_of<Polygamma>(x, 3.0); }
};

struct Digamma {
  static constexpr Info info{.name = "digamma", .cancels = true};
  GRADOPS_FORMULA V value(V x) { return math::digamma(x); }
  GRADOPS_FORMULA V slope(V x) { return math::trigamma(x); }
  GRADOPS_FORMULA Far<V> far_slope(V x) { return math::far_polygamma(x, 1); }
  GRADOPS_SYMBOLIC E curvature(E x) { return slope_of<Trigamma>(x); }
};

struct Lgamma {
  static constexpr Info info{.name = "lgamma", .aliases = {"gammaln"}, .cancels = true};
  GRADOPS_FORMULA V value(V x) { return math::lgamma(x); }
  GRADOPS_FORMULA V slope(V x) { return math::digamma(x); }
  GRADOPS_FORMULA Far<V> far_slope(V x) { return only_where((x != 0) & (abs(x) < V::epsilon), -1 / Far(x)); }
  GRADOPS_SYMBOLIC E curvature(E x) { return value_of<Trigamma>(x); }
};

struct Gamma {
  static constexpr Info info{.name = "gamma", .has_half_kernels = false};
  GRADOPS_FORMULA V value(V x) { return math::gamma(x); }
  GRADOPS_FORMULA V slope(V x) {
    const auto [fraction, exponent] = math::gamma_scaled(x);
    return math::scale_far(fraction * math::digamma(x), exponent);
  }
  GRADOPS_FORMULA Far<V> far_slope(V x) {
    return Far<V>::choose(abs(x) < V::epsilon, -1 / Far(x) / Far(x),
                          Far(math::gamma_scaled(x)) * Far(math::digamma(x)));
  }
  GRADOPS_SYMBOLIC E curvature(E x) {
    return slope_of<Gamma>(x) * value_of<Digamma>(x) + value_of<Gamma>(x) * value_of<Trigamma>(x);
  }
};

using gamma = Family<Polygamma, Trigamma, Digamma, Lgamma, Gamma>;

}  // namespace gradops::rules
