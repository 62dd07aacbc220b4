// Hyperbolic functions and their inverses.
#pragma once

#include "../math/hyperbolic.h"
#include "rule.h"

namespace gradops::rules {

struct Sinh {
  static constexpr Info info{
      .name = "sinh", .complex = true, .autocast = Autocast::kFloat32OnCuda, .slope_underflows = false};
  GRADOPS_FORMULA V value(V x) { return math::sinh_cosh(x).sinh; }
  GRADOPS_FORMULA V slope(V x) { return math::sinh_cosh(x).cosh; }
  GRADOPS_FORMULA Far<V> far_slope(V x) { return 0.5 * math::far_exp(abs(x)); }
  GRADOPS_SYMBOLIC E curvature(E x) { return value_of<Sinh>(x); }
};

struct Cosh {
  static constexpr Info info{
      .name = "cosh", .complex = true, .autocast = Autocast::kFloat32OnCuda, .slope_underflows = false};
  GRADOPS_FORMULA V value(V x) { return math::sinh_cosh(x).cosh; }
  GRADOPS_FORMULA V slope(V x) { return math::sinh_cosh(x).sinh; }
  GRADOPS_FORMULA Far<V> far_slope(V x) {
    return only_where(abs(x) > 1, Far(copysign(V(0.5), x)) * math::far_exp(abs(x)));
  }
  GRADOPS_SYMBOLIC E curvature(E x) { return value_of<Cosh>(x); }
};

struct Tanh {
  static constexpr Info info{.name = "tanh", .complex = true};
  GRADOPS_FORMULA V value(V x) { return math::tanh(x); }
  GRADOPS_FORMULA V slope(V x) { return math::sech_squared(x); }
  GRADOPS_FORMULA Far<V> far_slope(V x) { return 4 * math::far_exp(-2 * abs(x)); }
  GRADOPS_SYMBOLIC E curvature(E x) { return -2 * value_of<Tanh>(x) * slope_of<Tanh>(x); }
};

// What asinh and acosh share.
template <class Rule> struct InverseHyperbolic {
  GRADOPS_FORMULA Far<V> far_slope(V x) { return only_where(abs(x) > 2, 1 / Far(abs(x))); }
  GRADOPS_SYMBOLIC E curvature(E x) {
    const E s = slope_of<Rule>(x);
    return -chain(s, x) * s * s;
  }
};

struct Asinh : InverseHyperbolic<Asinh> {
  static constexpr Info info{.name = "asinh", .aliases = {"arcsinh"}, .complex = true};
  GRADOPS_FORMULA V value(V x) { return math::asinh(x); }
  GRADOPS_FORMULA V slope(V x) { return math::inverse_root_of_square_plus(x, 1); }
};

struct Acosh : InverseHyperbolic<Acosh> {
  static constexpr Info info{.name = "acosh", .aliases = {"arccosh"}, .complex = true};
  GRADOPS_FORMULA V value(V x) { return math::acosh(x); }
  GRADOPS_FORMULA V slope(V x) { return math::inverse_root_of_square_plus(x, -1); }
};

struct Atanh {
  static constexpr Info info{.name = "atanh", .aliases = {"arctanh"}, .complex = true};
  GRADOPS_FORMULA V value(V x) { return math::atanh(x); }
  GRADOPS_FORMULA V slope(V x) { return 1 / fma(-x, x, 1); }
  GRADOPS_SYMBOLIC E curvature(E x) {
    const E s = slope_of<Atanh>(x);
    return 2 * x * s * s;
  }
};

struct LogCosh {
  static constexpr Info info{.name = "log_cosh"};
  GRADOPS_FORMULA V value(V x) { return math::log_cosh(x); }
  GRADOPS_FORMULA V slope(V x) { return math::tanh(x); }
  GRADOPS_SYMBOLIC E curvature(E x) { return slope_of<Tanh>(x); }
};

using hyperbolic = Family<Sinh, Cosh, Tanh, Asinh, Acosh, Atanh, LogCosh>;

}  // namespace gradops::rules
