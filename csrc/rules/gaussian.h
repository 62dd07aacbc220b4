// The error function, its inverse, and GELU.
#pragma once

#include "../math/normal.h"
#include "logistic.h"

namespace gradops::rules {

struct Erf {
  static constexpr Info info{.name = "erf"};
  GRADOPS_FORMULA V value(V x) { return math::erf(x); }
  GRADOPS_FORMULA V slope(V x) {
    const V a = min(V(math::kErfcLimit<V>), abs(x));
    return math::gaussian(a, 1).times(math::kTwoOverRootPi);
  }
  GRADOPS_FORMULA Far<V> far_slope(V x) { return math::kTwoOverRootPi * math::far_exp(math::exact_product(-x, x)); }
  GRADOPS_SYMBOLIC E curvature(E x) { return -2 * chain(slope_of<Erf>(x), x); }
};

struct Erfinv {
  static constexpr Info info{.name = "erfinv", .autocast = Autocast::kFloat32OnCuda};
  GRADOPS_FORMULA V value(V x) { return math::erfinv(x); }
  GRADOPS_FORMULA V slope(V x) { return math::erfinv_slope(x); }
  GRADOPS_SYMBOLIC E curvature(E x) {
    const E s = slope_of<Erfinv>(x);
    return 2 * value_of<Erfinv>(x) * s * s;
  }
};

// x P(x) for a symmetric distribution P. Both forms work from the tail at -|x|, where nothing cancels.
struct Gelu {
  static constexpr Info info{.name = "gelu",
                             .parameters = {{"approximate", Parameter::kChoice, "\"none\"", {"none", "tanh"}}},
                             .aliases = {"gelu_erf"},
                             .cancels = true};

  template <class V> struct Tail {
    V size, slope;  // -gelu(-a) and gelu'(-a)
  };

  GRADOPS_FORMULA Tail<V> normal_tail(V x) {
    const V a = min(V(math::kNormalLimit<V>), abs(x));
    const auto density = math::gaussian(a, 0.5);
    return {density.times(a * math::scaled_normal_tail_at(math::moderate_quotient(1, a + 4))),
            density.times(math::scaled_gelu_slope(a))};
  }

  // P(x) = sigmoid(v), where v = x (kGeluLinear + kGeluCubic x^2).
  GRADOPS_FORMULA math::Wide<V> cubic_term(V a) {
    return math::exact_product(a, a) * math::wide_constant<V>(math::kGeluCubic, math::kGeluCubicRest);
  }
  GRADOPS_FORMULA math::Wide<V> logit(V a) {
    return (cubic_term(a) + math::wide_constant<V>(math::kGeluLinear, math::kGeluLinearRest)) * a;
  }
  GRADOPS_FORMULA V logit_slope(V a) { return fma(cubic_term(a).high, 3, math::kGeluLinear); }

  GRADOPS_FORMULA Tail<V> logistic_tail(V x) {
    const V a = min(V(math::by_type<V>(11.2, 21.65)), abs(x));  // v is about kExpLimit there
    const auto fall = math::exp_scaled_down(-logit(a));
    const V upper = math::moderate_quotient(1, 1 + fall.value());
    return {fall.times(a * upper), fall.times(upper * fma(-a * upper, logit_slope(a), 1))};
  }

  GRADOPS_FORMULA Tail<V> tail(V x, V form) { return form.uniform() == 0 ? normal_tail(x) : logistic_tail(x); }
  GRADOPS_FORMULA V value(V x, V form) { return copysign(max(V(0), x) - tail(x, form).size, x); }
  GRADOPS_FORMULA V slope(V x, V form) {
    const V mirrored = tail(x, form).slope;
    return select(x < 0, mirrored, 1 - mirrored);
  }
  GRADOPS_FORMULA Far<V> far_slope(V x, V form) {
    const V a = min(V(100), -x);  // far beyond kFarExpLimit
    if (form.uniform() != 0) return only_where(a > 2, Far(fma(-a, logit_slope(a), 1)) * math::far_exp(-logit(a)));
    const V factor = fma(a, -math::kInverseRootTwoPi, math::scaled_normal_tail(a));
    return only_where(a > 2, Far(factor) * math::far_exp(math::exact_product(-0.5 * a, a)));
  }

  GRADOPS_SYMBOLIC E curvature(E x, E form) {
    using namespace math;
    if (form.constant() == 0) {  // pdf(x) (2 - x^2), with pdf as the square of its root: halving x is exact.
      const E root = slope_of<Erf>(0.5 * x);
      return kInverseRootTwoPi * kPi / 4 * chain(root, 2 - x * x) * root;
    }
    const E a = select(x < 0, -x, x), cubic = kGeluCubic * a * a;  // the curvature is even
    const E v = a * (kGeluLinear + cubic), v_slope = kGeluLinear + 3 * cubic, upper = value_of<Sigmoid>(v);
    const E factor = upper * (2 * v_slope + 6 * cubic - a * v_slope * v_slope * value_of<Tanh>(0.5 * v));
    // sigmoid(-v) magnifies the rounding error of a large v. There, derive it from the slope, which uses a wide v.
    return select(a > 2, chain(slope_of<Gelu>(-a, form), factor / (1 - a * v_slope * upper)),
                  value_of<Sigmoid>(-v) * factor);
  }
};

using gaussian = Family<Erf, Erfinv, Gelu>;

}  // namespace gradops::rules
