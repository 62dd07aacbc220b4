// Fixed powers and roots, and the length of a vector in the plane.
#pragma once

#include "../math/cube_root.h"
#include "../math/inverse_root.h"
#include "../math/plane.h"
#include "rule.h"

namespace gradops::rules {

struct Square {
  static constexpr Info info{.name = "square",
                             .complex = true,
                             .autocast = Autocast::kFloat32OnCuda,
                             .in_place = true,
                             .algebraic = true,
                             .slope_underflows = false};
  GRADOPS_FORMULA V value(V x) { return x * x; }
  GRADOPS_FORMULA V slope(V x) { return x + x; }
  GRADOPS_SYMBOLIC E curvature(E) { return 2; }
};

struct Cube {
  static constexpr Info info{.name = "_cube", .algebraic = true};
  GRADOPS_FORMULA V value(V x) { return x * x * x; }
  GRADOPS_FORMULA V slope(V x) { return 3 * x * x; }
  GRADOPS_SYMBOLIC E curvature(E x) { return 6 * x; }
};

struct Reciprocal {
  static constexpr Info info{
      .name = "reciprocal", .complex = true, .autocast = Autocast::kFloat32OnCuda, .in_place = true, .algebraic = true};
  GRADOPS_FORMULA V value(V x) { return 1 / x; }
  GRADOPS_FORMULA V slope(V x) { return -value(x) * value(x); }
  GRADOPS_SYMBOLIC E curvature(E x) { return -2 * (slope_of<Reciprocal>(x) / x); }
};

struct InverseSquare {
  static constexpr Info info{.name = "_inverse_square", .algebraic = true};
  GRADOPS_FORMULA V value(V x) { return 1 / x / x; }
  GRADOPS_FORMULA V slope(V x) { return -2 / x / x / x; }
  GRADOPS_SYMBOLIC E curvature(E x) { return -3 * (slope_of<InverseSquare>(x) / x); }
};

struct SqrtFromOutput {
  static constexpr Info info{.name = "_sqrt_from_output", .output_of = "sqrt"};
  static constexpr bool slope_only = true;
  GRADOPS_FORMULA V slope(V root) { return 0.5 / root; }
  GRADOPS_SYMBOLIC E curvature(E root) { return -slope_of<SqrtFromOutput>(root) / root; }
};

struct Sqrt {
  static constexpr Info info{
      .name = "sqrt", .slope_from_output = SqrtFromOutput::info.name, .complex = true, .in_place = true};
  GRADOPS_FORMULA V value(V x) { return sqrt(x); }
  GRADOPS_FORMULA V slope(V x) { return SqrtFromOutput::slope(sqrt(x)); }
  GRADOPS_SYMBOLIC E curvature(E x) { return -0.5 * slope_of<Sqrt>(x) / x; }
};

struct SqrtWithGradeps {
  static constexpr Info info{
      .name = "sqrt_with_gradeps", .parameters = {{"eps", Parameter::kPositive, "1e-06"}}, .algebraic = true};
  GRADOPS_FORMULA V value(V x, V) { return sqrt(x); }
  GRADOPS_FORMULA V slope(V x, V eps) { return 0.5 / (sqrt(x) + eps); }
  // The root inside the slope is softened too, so this is not the slope's true derivative, which is infinite at 0.
  GRADOPS_SYMBOLIC E curvature(E x, E eps) {
    const E s = slope_of<SqrtWithGradeps>(x, eps);
    return -2 * s * s * s;
  }
};

struct Rsqrt {
  static constexpr Info info{.name = "rsqrt", .complex = true, .autocast = Autocast::kFloat32OnCuda};
  GRADOPS_FORMULA V value(V x) { return math::inverse_root(x); }
  // -1 / (2 x sqrt(x)). Both sides are times 4, or the divisor would be subnormal where the slope is finite.
  GRADOPS_FORMULA V slope_by_root(V x) { return -2 / (x * (4 * sqrt(x))); }
  GRADOPS_FORMULA V slope(V x) { return math::kIteratesRoot<V> ? -0.5 * value(x) / x : slope_by_root(x); }
  GRADOPS_FORMULA Far<V> far_slope(V x) { return slope_by_root(Far(x)); }
  GRADOPS_SYMBOLIC E curvature(E x) { return -1.5 * (slope_of<Rsqrt>(x) / x); }
};

struct Cbrt {
  static constexpr Info info{.name = "cbrt"};
  GRADOPS_FORMULA V value(V x) { return flip_sign(math::cube_root_power<1>(x), x); }
  GRADOPS_FORMULA V slope(V x) { return math::cube_root_power<-2>(x); }
  GRADOPS_SYMBOLIC E curvature(E x) { return -2.0 / 3 * slope_of<Cbrt>(x) / x; }
};

struct Rcbrt {
  static constexpr Info info{.name = "rcbrt"};
  GRADOPS_FORMULA V value(V x) { return flip_sign(math::cube_root_power<-1>(x), x); }
  GRADOPS_FORMULA V slope(V x) { return -math::cube_root_power<-4>(x); }
  GRADOPS_FORMULA Far<V> far_slope(V x) { return Far(abs(value(x))) / (-3 * Far(abs(x))); }
  GRADOPS_SYMBOLIC E curvature(E x) { return -4.0 / 3 * (slope_of<Rcbrt>(x) / x); }
};

struct Hypot {
  static constexpr Info info{.name = "hypot", .operands = {"x", "y"}, .crowds_registers = true};
  GRADOPS_FORMULA V value(V x, V y) { return math::length<V>({x, y}); }
  GRADOPS_FORMULA Partials<V> slope(V x, V y) {
    const auto direction = math::over_length<1, V>({x, y});
    return {direction.x, direction.y};
  }
  GRADOPS_PARTIAL Far<V> far_slope(V x, V y) {
    return Far(kOperand == 0 ? x : y) / sqrt(Far(x) * Far(x) + Far(y) * Far(y));
  }
  GRADOPS_SYMBOLIC Hessian<E> curvature(E x, E y) {
    const E length = value_of<Hypot>(x, y), divisor = select(length == 0, 1, length);
    const E cos = slope_of<Hypot, 0>(x, y), sin = slope_of<Hypot, 1>(x, y);
    return {sin * (sin / divisor), -cos * (sin / divisor), cos * (cos / divisor)};
  }
};

using roots =
    Family<Square, Cube, Reciprocal, InverseSquare, SqrtFromOutput, Sqrt, SqrtWithGradeps, Rsqrt, Cbrt, Rcbrt, Hypot>;

}  // namespace gradops::rules
