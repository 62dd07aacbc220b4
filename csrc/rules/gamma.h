// The gamma function and its logarithmic derivatives.
#pragma once

#include "../math/polygamma.h"
#include "rule.h"

namespace gradops::rules {

// Public as polygamma(n, x), in torch's order of arguments.
struct Polygamma {
  static constexpr Info info{.name = "_polygamma", .parameters = {{"n", Parameter::kOrder}}};
  GRADOPS_FORMULA V value(V x, V n) { return math::polygamma(x, static_cast<int>(n.uniform())); }
  GRADOPS_FORMULA V slope(V x, V n) { return value(x, n + 1); }
  GRADOPS_EXPRESSION E curvature(E x, E n) { return slope_of<Polygamma>(x, n + 1); }
};

struct Trigamma {
  static constexpr Info info{.name = "trigamma"};
  GRADOPS_FORMULA V value(V x) { return math::trigamma(x); }
  GRADOPS_FORMULA V slope(V x) { return math::polygamma(x, 2); }
  GRADOPS_EXPRESSION E curvature(E x) { return value_of<Polygamma>(x, 3.0); }
};

struct Digamma {
  static constexpr Info info{.name = "digamma"};
  GRADOPS_FORMULA V value(V x) { return math::digamma(x); }
  GRADOPS_FORMULA V slope(V x) { return math::trigamma(x); }
  GRADOPS_EXPRESSION E curvature(E x) { return slope_of<Trigamma>(x); }
};

struct Lgamma {
  static constexpr Info info{.name = "lgamma", .aliases = {"gammaln"}};
  GRADOPS_FORMULA V value(V x) { return math::lgamma(x); }
  GRADOPS_FORMULA V slope(V x) { return math::digamma(x); }
  GRADOPS_EXPRESSION E curvature(E x) { return value_of<Trigamma>(x); }
};

struct Gamma {
  static constexpr Info info{.name = "gamma"};
  GRADOPS_FORMULA V value(V x) { return math::gamma(x); }
  GRADOPS_FORMULA V slope(V x) {
    const auto [fraction, exponent] = math::gamma_scaled(x);
    return math::scale_far(fraction * math::digamma(x), exponent);
  }
  GRADOPS_EXPRESSION E curvature(E x) {
    return slope_of<Gamma>(x) * value_of<Digamma>(x) + value_of<Gamma>(x) * value_of<Trigamma>(x);
  }
};

using gamma = Family<Polygamma, Trigamma, Digamma, Lgamma, Gamma>;

}  // namespace gradops::rules
