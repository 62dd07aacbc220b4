// Logarithms of odds, complements and normalising constants.
#pragma once

#include "../math/beta.h"
#include "exponential.h"
#include "gamma.h"

namespace gradops::rules {

struct Logit {
  static constexpr Info info{.name = "logit"};
  // From the nearer end, whose distance is exact: the odds are 1 + (1 - 2 near) / near.
  GRADOPS_FORMULA V value(V x) {
    const V near = min(1 - x, x);
    V size = math::log1p_moderate(fma(near, -2, 1) / near);
    const auto usual = near > V::epsilon / 2;  // so that the odds are within kLog1pLimit
    if (!all(usual)) [[unlikely]]
      size = select(usual, size, -math::log_outlined(near));
    return flip_sign(size, x - 0.5);
  }
  GRADOPS_FORMULA V slope(V x) {
    const V product = fma(-x, x, x);
    return select(product < 0, math::kNan, 1 / abs(product));
  }
  GRADOPS_FORMULA Far<V> far_slope(V x) { return only_where((x > 0) & (x < 0.5), 1 / Far(x)); }
  GRADOPS_SYMBOLIC E curvature(E x) {
    const E s = slope_of<Logit>(x);
    return (2 * x - 1) * s * s;
  }
};

struct Log1mexp {
  static constexpr Info info{.name = "log1mexp"};
  GRADOPS_FORMULA V value(V x) {
    const auto [e, rest] = math::decay_and_rest(x);
    return select(x > 0, math::kNan, math::log_of_complement(rest, e));
  }
  GRADOPS_FORMULA V slope(V x) {
    const auto [e, rest] = math::decay_and_rest(x);
    return select(x > 0, math::kNan, -e / abs(rest));
  }
  GRADOPS_FORMULA Far<V> far_slope(V x) {
    return only_where(x < 0, Far<V>::choose(x < -1, -math::far_exp(x), 1 / Far(x)));
  }
  GRADOPS_SYMBOLIC E curvature(E x) {
    const E s = slope_of<Log1mexp>(x);
    return s * (1 - s);
  }
};

struct Xlogy {
  static constexpr Info info{.name = "xlogy", .operands = {"x", "y"}};
  static constexpr Reads only_compared[] = {kX, kNeither};
  GRADOPS_FORMULA V value(V x, V y) { return select((x == 0) & (y == y), 0, x * math::log(y)); }
  GRADOPS_FORMULA Partials<V> slope(V x, V y) {
    const auto is_flat = (x == 0) & (y <= 0);
    return {select(is_flat, 0, math::log(y)), select(is_flat, 0, x / y)};
  }
  GRADOPS_PARTIAL Far<V> far_slope(V x, V y)
    requires(kOperand == 1)
  {
    return Far(x) / Far(y);
  }
  GRADOPS_SYMBOLIC Hessian<E> curvature(E x, E y) {
    const E divisor = select(x == 0, select(y > 0, y, math::kInfinity), y);
    return {0, 1 / divisor, -(x / divisor) / divisor};
  }
};

struct Lbeta {
  static constexpr Info info{.name = "lbeta", .operands = {"a", "b"}, .has_half_kernels = false};
  GRADOPS_FORMULA V value(V a, V b) { return math::lbeta(a, b); }
  GRADOPS_FORMULA Partials<V> slope(V a, V b) {
    return {-math::digamma_difference(a, b), -math::digamma_difference(b, a)};
  }
  GRADOPS_PARTIAL Far<V> far_slope(V a, V b) {
    const V own = kOperand == 0 ? a : b, other = kOperand == 0 ? b : a;
    // It overflows only beside the pole, and underflows only where `other` is by far the smaller.
    const Far<V> at_pole = Far(other) / (Far(own) * (Far(own) + Far(other)));
    return only_where((a > 0) & (b > 0),
                      -Far<V>::choose(own < V::epsilon, at_pole, Far(other) * math::far_polygamma(own, 1)));
  }
  GRADOPS_SYMBOLIC Hessian<E> curvature(E a, E b) {
    const E shared = value_of<Trigamma>(a + b);
    return {value_of<Trigamma>(a) - shared, -shared, value_of<Trigamma>(b) - shared};
  }
};

using log_space = Family<Logit, Log1mexp, Xlogy, Lbeta>;

}  // namespace gradops::rules
