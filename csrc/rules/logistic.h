// The logistic function, and the smooth activations that are built on it.
#pragma once

#include "arithmetic.h"
#include "exponential.h"
#include "hyperbolic.h"

namespace gradops::rules {

struct Sigmoid {
  static constexpr Info info{.name = "sigmoid", .complex = true};
  GRADOPS_FORMULA V value(V x) { return math::logistic(x); }
  GRADOPS_FORMULA V slope(V x) { return math::logistic_slope(math::decay(x)); }
  GRADOPS_FORMULA Far<V> far_slope(V x) { return math::far_exp(-abs(x)); }
  GRADOPS_SYMBOLIC E curvature(E x) { return -value_of<Tanh>(0.5 * x) * slope_of<Sigmoid>(x); }
};

struct LogSigmoid {
  static constexpr Info info{.name = "log_sigmoid"};
  GRADOPS_FORMULA V value(V x) { return min(V(0), x) - math::log1p_unit(math::decay(x).value()); }
  GRADOPS_FORMULA V slope(V x) { return Sigmoid::value(-x); }
  GRADOPS_FORMULA Far<V> far_slope(V x) { return math::far_exp(-x); }
  GRADOPS_SYMBOLIC E curvature(E x) { return -slope_of<Sigmoid>(x); }
};

// beta x as a Wide, since exp magnifies its error. `rest` is the rounding error of beta.
template <class V> GRADOPS_INLINE math::Wide<V> sharpened(V x, V beta, V rest) { return math::Wide<V>{beta, rest} * x; }

// The slope of sigmoid at beta x.
struct SharpSigmoid {
  static constexpr Info info{.name = "_sharp_sigmoid",
                             .parameters = {{"beta", Parameter::kNonZero}},
                             .has_half_kernels = false,
                             .wide_parameter = true};
  static constexpr bool slope_only = true;
  GRADOPS_FORMULA V slope(V x, V beta, V rest) { return math::logistic_slope(math::decay(sharpened(x, beta, rest))); }
  GRADOPS_FORMULA Far<V> far_slope(V x, V beta, V rest) {
    return math::far_exp(sharpened(-flip_sign(abs(x), beta), beta, rest));
  }
  GRADOPS_SYMBOLIC E curvature(E x, E beta) {
    return value_of<Tanh>(-0.5 * beta * x) * (beta * slope_of<SharpSigmoid>(x, beta));
  }
};

struct Softplus {
  static constexpr Info info{.name = "softplus",
                             .parameters = {{"beta", Parameter::kNonZero, "1."}},
                             .aliases = {"softrelu"},
                             .autocast = Autocast::kFloat32OnCuda,
                             .wide_parameter = true};
  GRADOPS_FORMULA V value(V x, V beta, V rest = 0) {
    if (beta.uniform() == 1 && rest.uniform() == 0) return max(V(0), x) + math::log1p_unit(math::decay(x).value());
    const V e = math::decay(sharpened(x, beta, rest)).value();
    V bend = math::log1p_unit(e) / beta;
    if (const auto lost = (e < V::tiny) & (abs(beta) < 1); any(lost)) [[unlikely]] {
      using Full = typename V::Full;
      bend =
          select(lost, V((SharpSigmoid::far_slope(Full(x), Full(beta), Full(rest)) / Far(Full(beta))).value()), bend);
    }
    return select(beta * x > 0, x, 0) + bend;
  }
  GRADOPS_FORMULA V slope(V x, V beta, V rest = 0) {
    if (beta.uniform() == 1 && rest.uniform() == 0) return Sigmoid::value(x);
    return math::logistic(beta * x, math::decay(sharpened(x, beta, rest)).value());
  }
  GRADOPS_FORMULA Far<V> far_slope(V x, V beta, V rest) { return SharpSigmoid::far_slope(x, beta, rest); }
  GRADOPS_SYMBOLIC E curvature(E x, E beta) { return beta * slope_of<SharpSigmoid>(x, beta); }
};

struct Softsign {
  static constexpr Info info{.name = "softsign", .algebraic = true};
  GRADOPS_FORMULA V value(V x) {
    const V a = min(V(V::huge), abs(x));
    return flip_sign(a / (1 + a), x);
  }
  GRADOPS_FORMULA V slope(V x) { return 1 / fma(abs(x), abs(x) + 2, 1); }
  GRADOPS_SYMBOLIC E curvature(E x) { return -2 * slope_of<Abs>(x) * slope_of<Softsign>(x) / (1 + value_of<Abs>(x)); }
};

// tanh(softplus(x)) = e (e + 2) / (e (e + 2) + 2) with e = exp(x).
struct Mish {
  static constexpr Info info{.name = "mish", .cancels = true};
  // Beyond this the value is x and the slope is 1 in double, and e^4 still fits a float.
  static constexpr double kLinearFrom = 21;
  GRADOPS_FORMULA V value(V x) {
    const V near = math::clamp(x, -math::kExpLimit<V>, kLinearFrom);
    const auto growth = math::exp_scaled_down(near);
    const V e = growth.value();
    return select(x > kLinearFrom, x, growth.times(near * math::moderate_quotient(e + 2, fma(e, e + 2, 2))));
  }
  GRADOPS_FORMULA V slope(V x) {
    const V near = math::clamp(x, -math::kExpLimit<V>, kLinearFrom);
    const auto growth = math::exp_scaled_down(near);
    const V e = growth.value(), divisor = fma(e, e + 2, 2);
    return select(x > kLinearFrom, 1,
                  growth.times(math::moderate_quotient(fma(e + 2, divisor, near * fma(e, 4, 4)), divisor * divisor)));
  }
  GRADOPS_FORMULA Far<V> far_slope(V x) { return only_where(x < -2, Far(1 + x) * math::far_exp(x)); }
  // sech(softplus)^2 sigmoid (2 + x (1 - sigmoid - 2 sigmoid tanh(softplus))). The small factor is applied as its
  // square root, twice, because it becomes subnormal before the product does.
  GRADOPS_SYMBOLIC E curvature(E x) {
    const E softplus = value_of<Softplus>(x, 1.0), sigmoid = value_of<Sigmoid>(x);
    const E fall = value_of<Sigmoid>(-x);  // exp(-softplus)
    const E root = value_of<Exp>(0.5 * value_of<LogSigmoid>(x)) * (2 * fall / (1 + fall * fall));
    return chain(root, 2 + x * (fall - 2 * sigmoid * value_of<Tanh>(softplus))) * root;
  }
};

// Like Gelu, from the tail at -|x|.
struct Silu {
  static constexpr Info info{.name = "silu", .complex = true};
  GRADOPS_FORMULA V value(V x) {
    const V a = min(V(math::kExpLimit<V>), abs(x));
    const auto fall = math::exp_scaled_down(-a);
    return copysign(max(V(0), x) - fall.times(math::moderate_quotient(a, 1 + fall.value())), x);
  }
  GRADOPS_FORMULA V slope(V x) {
    const V a = min(V(math::kExpLimit<V>), abs(x));
    const auto fall = math::exp_scaled_down(-a);
    const V e = fall.value(), mirrored = fall.times(math::moderate_quotient(1 - a + e, fma(e, e + 2, 1)));
    return select(x < 0, mirrored, 1 - mirrored);
  }
  GRADOPS_FORMULA Far<V> far_slope(V x) { return Mish::far_slope(x); }
  // sigmoid'(x) (2 - x tanh(x / 2)), with the small factor applied as its square root twice, as in Mish.
  GRADOPS_SYMBOLIC E curvature(E x) {
    const E root = 0.5 / value_of<Cosh>(0.5 * x);
    return chain(root, 2 - x * value_of<Tanh>(0.5 * x)) * root;
  }
};

// (1 - target) softplus(x) + weight target softplus(-x). A term whose factor is 0 is 0 at an infinite x too.
struct LogitLoss {
  static constexpr Info info{.name = "_logit_loss",
                             .operands = {"x", "target", "weight"},
                             .reads = {kAll, Reads(kX | kZ), kBoth},
                             .has_half_kernels = false};
  GRADOPS_FORMULA V times(V factor, V x) { return select((factor == 0) & (x == x), 0, factor * x); }
  GRADOPS_FORMULA V value(V x, V target, V weight) {
    const V of_no = 1 - target, of_yes = weight * target;
    return fma(of_no + of_yes, math::log1p_unit(math::decay(x).value()), times(select(x < 0, of_yes, of_no), abs(x)));
  }
  GRADOPS_FORMULA ThreePartials<V> slope(V x, V target, V weight) {
    const V e = math::decay(x).value(), bend = math::log1p_unit(e);
    return {fma(1 - target, select(x < 0, e, 1), -weight * target * select(x < 0, 1, e)) / (1 + e),
            fma(weight - 1, bend, times(select(x < 0, weight, 1), -x)), times(target, bend + max(V(0), -x))};
  }
  GRADOPS_PARTIAL Far<V> far_slope(V x, V target, V weight)
    requires(kOperand == 0)
  {
    return only_where(((x > 20) & (target == 1)) | ((x < -20) & (weight * target == 0)),
                      Far(select(x < 0, 1 - target, -weight)) * math::far_exp(-abs(x)));
  }
  GRADOPS_SYMBOLIC HessianOfThree<E> curvature(E x, E target, E weight) {
    const E no = value_of<Sigmoid>(-x);
    return {(1 - target + weight * target) * slope_of<Sigmoid>(x),
            -value_of<Sigmoid>(x) - weight * no,
            -target * no,
            0,
            -value_of<LogSigmoid>(x),
            0};
  }
};

using logistic = Family<Sigmoid, LogSigmoid, SharpSigmoid, Softplus, Softsign, Mish, Silu, LogitLoss>;

}  // namespace gradops::rules
