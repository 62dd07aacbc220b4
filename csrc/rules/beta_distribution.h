// How a draw of the Beta distribution moves with its shapes. The draw is given as u = logit x, since x may underflow.
#pragma once

#include "../math/beta_path.h"
#include "quantiles.h"

namespace gradops::rules {

struct BetaLogit : StandsAlone {
  GRADOPS_FORMULA typename V::Mask moves(V a, V b, V u) { return is_shape(a) & is_shape(b) & math::is_finite(u); }
  // torch's samplers accept a shape of 0. Its draws stay at 0 or 1, as does an infinite u, so the slope is 0.
  GRADOPS_FORMULA V with_ends(V a, V b, V u, V inside) {
    const auto stays = (a >= 0) & (b >= 0) & ((a == 0) | (b == 0) | (abs(u) == math::kInfinity));
    return select(moves(a, b, u), inside, select(stays, 0, math::kNan));
  }
  // One register at a time: several would spill in these loops, and fewer lanes wait less for the slowest to converge.
  template <class V, class Formula> GRADOPS_INLINE static ThreePartials<V> by_register(V a, V b, V u, Formula formula) {
    using One = math::Number<typename V::Element, 1>;
    ThreePartials<V> all;
    for (int k = 0; k < V::lanes / One::lanes; ++k) {
      One first, second, logit;
      first.r[0] = a.r[k], second.r[0] = b.r[k], logit.r[0] = u.r[k];
      const ThreePartials<One> one = formula(first, second, logit);
      all.x.r[k] = one.x.r[0], all.y.r[k] = one.y.r[0], all.z.r[k] = one.z.r[0];
    }
    return all;
  }
  // du/da and du/db.
  template <class V> GRADOPS_OUTLINE static ThreePartials<V> motion(V first, V second, V logit) {
    return by_register(first, second, logit, [](auto a, auto b, auto u) {
      const auto slopes = math::logit_slopes(a, b, u, moves(a, b, u));
      return ThreePartials<decltype(a)>{with_ends(a, b, u, slopes.by_a), with_ends(a, b, u, slopes.by_b), 0};
    });
  }
};

// du/da at a fixed quantile. By symmetry, du/db is its negative at (b, a, -u).
struct BetaImplicitGrad : BetaLogit {
  static constexpr Info info{.name = "_beta_implicit_grad", .operands = {"a", "b", "u"}, .has_half_kernels = false};
  GRADOPS_FORMULA V value(V a, V b, V u) { return motion(a, b, u).x; }
  template <class V> GRADOPS_OUTLINE static ThreePartials<V> slope(V first, V second, V logit) {
    return by_register(first, second, logit, [](auto a, auto b, auto u) {
      const auto [by_a, by_b, by_u] = math::logit_curvatures(a, b, u, moves(a, b, u));
      return ThreePartials<decltype(a)>{with_ends(a, b, u, by_a), with_ends(a, b, u, by_b), with_ends(a, b, u, by_u)};
    });
  }
  GRADOPS_SYMBOLIC HessianOfThree<E> curvature(E, E, E) {
    const E missing =
        E::unsupported("gradops: the draws of Beta and Dirichlet have derivatives up to the second order only");
    return {missing, missing, missing, missing, missing, missing};
  }
};

// Returns the draw u unchanged, with the derivatives in a and b that hold its quantile fixed.
struct BetaPath : BetaLogit {
  static constexpr Info info{.name = "_beta_path", .operands = {"a", "b", "u"}, .has_half_kernels = false};
  GRADOPS_FORMULA V value(V, V, V u) { return u; }
  GRADOPS_FORMULA ThreePartials<V> slope(V a, V b, V u) { return motion(a, b, u); }
  GRADOPS_PARTIAL Far<V> far_slope(V first, V second, V logit)
    requires(kOperand < 2)
  {
    const auto parts = by_register(first, second, logit, [](auto a, auto b, auto u) {
      const auto slopes = math::far_logit_slopes(a, b, u, moves(a, b, u));
      const auto slope = only_where(moves(a, b, u), kOperand == 0 ? slopes.by_a : slopes.by_b);
      return ThreePartials<decltype(a)>{slope.fraction, slope.exponent, 0};
    });
    return {parts.x, parts.y};
  }
  GRADOPS_SYMBOLIC HessianOfThree<E> curvature(E a, E b, E u) {
    using Slope = BetaImplicitGrad;
    const E mirrored = -u, by_a = value_of<Slope>(a, b, u), mirrored_by_b = value_of<Slope>(b, a, mirrored);
    const E by_u = slope_of<Slope, 2>(a, b, u);
    const E twice_by_a = slope_of<Slope, 0>(a, b, u) + chain(by_a, by_u);
    const E mixed = slope_of<Slope, 1>(a, b, u) - chain(mirrored_by_b, by_u);
    const E mirrored_twice =
        slope_of<Slope, 0>(b, a, mirrored) + chain(mirrored_by_b, slope_of<Slope, 2>(b, a, mirrored));
    return {twice_by_a, mixed, 0, -mirrored_twice, 0, 0};
  }
};

using beta_distribution = Family<BetaImplicitGrad, BetaPath>;

}  // namespace gradops::rules
