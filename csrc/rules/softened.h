// Inverse functions with their true values, whose slopes have `eps` added to a root and so stay finite.
#pragma once

#include "../math/hyperbolic.h"
#include "../math/inverse_trig.h"
#include "rule.h"

namespace gradops::rules {

constexpr Info softened_info(const char* name) {
  return {.name = name, .parameters = {{"eps", Parameter::kPositive, "1e-06"}}};
}

// kSign x s^3. As in sqrt_with_gradeps, the root that the slope's derivative brings is softened too.
template <class Rule, int kSign> struct Softened {
  GRADOPS_SYMBOLIC E curvature(E x, E eps) {
    const E s = slope_of<Rule>(x, eps);
    return kSign * chain(s, x) * s * s;
  }
};

struct AsinWithGradeps : Softened<AsinWithGradeps, 1> {
  static constexpr Info info = softened_info("asin_with_gradeps");
  GRADOPS_FORMULA V value(V x, V) { return math::asin(x); }
  GRADOPS_FORMULA V slope(V x, V eps) { return 1 / (sqrt(fma(-x, x, 1)) + eps); }
  GRADOPS_FORMULA Far<V> far_slope(V x, V eps) { return 1 / Far(sqrt(fma(-x, x, 1)) + eps); }
};

struct AcosWithGradeps : Softened<AcosWithGradeps, 1> {
  static constexpr Info info = softened_info("acos_with_gradeps");
  GRADOPS_FORMULA V value(V x, V) { return math::acos(x); }
  GRADOPS_FORMULA V slope(V x, V eps) { return -AsinWithGradeps::slope(x, eps); }
  GRADOPS_FORMULA Far<V> far_slope(V x, V eps) { return -AsinWithGradeps::far_slope(x, eps); }
};

struct AcoshWithGradeps : Softened<AcoshWithGradeps, -1> {
  static constexpr Info info = softened_info("acosh_with_gradeps");
  GRADOPS_FORMULA V value(V x, V) { return math::acosh(x); }
  GRADOPS_FORMULA V slope(V x, V eps) { return 1 / (math::root_of_square_plus(x, -1) + eps); }
  GRADOPS_FORMULA Far<V> far_slope(V x, V eps) { return 1 / (Far(math::root_of_square_plus(x, -1)) + Far(eps)); }
};

using softened = Family<AsinWithGradeps, AcosWithGradeps, AcoshWithGradeps>;

}  // namespace gradops::rules
