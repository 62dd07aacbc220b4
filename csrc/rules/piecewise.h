// Functions made of straight and quadratic pieces.
#pragma once

#include "arithmetic.h"

namespace gradops::rules {

struct Relu {
  static constexpr Info info{.name = "relu", .selects = true, .slope_from_output = "relu"};
  GRADOPS_FORMULA V value(V x) { return max(V(0), x); }
  GRADOPS_FORMULA V slope(V x) { return select(x > 0, 1, value(x)); }
};

struct Prelu {
  // As in torch, both partials count as functions of both operands.
  static constexpr Info info{.name = "prelu", .operands = {"x", "weight"}, .autocast = Autocast::kLowerPrecision};
  GRADOPS_FORMULA V value(V x, V weight) { return select(x > 0, x, weight * x); }
  GRADOPS_FORMULA Partials<V> slope(V x, V weight) { return {select(x > 0, 1, weight), min(V(0), x)}; }
  GRADOPS_SYMBOLIC Hessian<E> curvature(E x, E) { return {0, select(x > 0, 0, 1), 0}; }
};

struct LeakyRelu {
  static constexpr Info info{
      .name = "leaky_relu", .parameters = {{"slope", Parameter::kFinite, "0.01"}}, .aliases = {"xelu"}};
  GRADOPS_FORMULA V value(V x, V slope) { return Prelu::value(x, slope); }
  GRADOPS_FORMULA V slope(V x, V slope) { return Prelu::slope(x, slope).x; }
};

// One side of clip: kSign is 1 for a lower bound and -1 for an upper one. At a tie, x gets the gradient.
template <int kSign> struct Bound : OnlyCompares {
  GRADOPS_FORMULA V value(V x, V bound) {
    return select(bound == bound, kSign > 0 ? max(bound, x) : min(bound, x), bound);
  }
  GRADOPS_FORMULA Partials<V> slope(V x, V bound) {
    return {select(kSign > 0 ? x >= bound : x <= bound, 1, 0), select(kSign > 0 ? x < bound : x > bound, 1, 0)};
  }
};

struct AtLeast : Bound<1> {
  static constexpr Info info{.name = "_clip_min", .operands = {"x", "min"}, .selects = true};
};

struct AtMost : Bound<-1> {
  static constexpr Info info{.name = "_clip_max", .operands = {"x", "max"}, .selects = true};
};

struct Between : OnlyCompares {
  static constexpr Info info{.name = "_clip_between", .operands = {"x", "min", "max"}, .selects = true};
  GRADOPS_FORMULA V value(V x, V low, V high) { return AtMost::value(AtLeast::value(x, low), high); }
  GRADOPS_FORMULA ThreePartials<V> slope(V x, V low, V high) {
    const Partials<V> first = AtLeast::slope(x, low), second = AtMost::slope(AtLeast::value(x, low), high);
    return {first.x * second.x, first.y * second.x, second.y};
  }
};

struct Clip : OnlyCompares {
  static constexpr Info info{
      .name = "clip",
      .parameters = {{"min", Parameter::kLowerBound, "None"}, {"max", Parameter::kUpperBound, "None"}},
      .aliases = {"clamp"},
      .selects = true};
  GRADOPS_FORMULA V value(V x, V low, V high) { return Between::value(x, low, high); }
  GRADOPS_FORMULA V slope(V x, V low, V high) { return select((x >= low) & (x <= high), 1, 0); }
};

struct SmoothL1 {
  static constexpr Info info{
      .name = "smooth_l1", .parameters = {{"sigma", Parameter::kPositive, "1."}}, .autocast = Autocast::kFloat32};
  // sigma^2 x, also where sigma^2 is out of range.
  GRADOPS_FORMULA V stretched(V x, V sigma) {
    const auto square = sigma.uniform() * sigma.uniform();
    return square >= V::tiny && square <= V::huge ? sigma * sigma * x : sigma * (sigma * x);
  }
  GRADOPS_FORMULA V value(V x, V sigma) {
    const V root = sigma * x;
    return select(abs(stretched(x, sigma)) < 1, 0.5 * root * root, abs(x) - 0.5 / sigma / sigma);
  }
  GRADOPS_FORMULA V slope(V x, V sigma) { return math::clamp(stretched(x, sigma), -1, 1); }
  GRADOPS_FORMULA Far<V> far_slope(V x, V sigma) { return Far(sigma) * Far(sigma) * Far(x); }
  GRADOPS_SYMBOLIC E curvature(E x, E sigma) {
    return select(value_of<Abs>(slope_of<SmoothL1>(x, sigma)) < 1, sigma * sigma, 0);
  }
};

// For patch(): torch's loss saves its two operands, and not their difference.
struct SmoothL1Loss {
  static constexpr Info info{
      .name = "_smooth_l1_loss", .operands = {"x", "y"}, .parameters = {{"sigma", Parameter::kPositive}}};
  GRADOPS_FORMULA V value(V x, V y, V sigma) { return SmoothL1::value(x - y, sigma); }
  GRADOPS_FORMULA Partials<V> slope(V x, V y, V sigma) {
    const V by_x = SmoothL1::slope(x - y, sigma);
    return {by_x, -by_x};
  }
  GRADOPS_SYMBOLIC Hessian<E> curvature(E x, E y, E sigma) {
    const E by_x = SmoothL1::curvature(x - y, sigma);
    return {by_x, -by_x, by_x};
  }
};

// For patch(): torch's slope is 0 at NaN, so an L1 loss keeps training when some targets are NaN.
struct AbsFlatAtNan {
  static constexpr Info info{.name = "_abs_flat_at_nan"};
  GRADOPS_FORMULA V value(V x) { return Abs::value(x); }
  GRADOPS_FORMULA V slope(V x) { return select(x == x, Abs::slope(x), 0); }
};

// For patch(): torch's slope is 0 at 0, as for abs. So copysign(abs(x)^p, x) and the like have a gradient of 0 there.
struct CopysignFlatAtZero {
  static constexpr Info info{
      .name = "_copysign_flat_at_zero", .operands = {"x", "y"}, .reads = {kBoth, kNeither}, .selects = true};
  GRADOPS_FORMULA V value(V x, V y) { return Copysign::value(x, y); }
  GRADOPS_FORMULA Partials<V> slope(V x, V y) { return {select(x == 0, 0, Copysign::slope(x, y).x), 0}; }
};

// As torch's clamp is since 2.14.
struct ClipFlatAtBounds : Clip {
  static constexpr Info info{.name = "_clip_flat_at_bounds",
                             .parameters = {Clip::info.parameters[0], Clip::info.parameters[1]},
                             .selects = true};
  GRADOPS_FORMULA V slope(V x, V low, V high) {
    return select((x == low) & math::is_finite(low), 0,
                  select((x == high) & math::is_finite(high), 0, Clip::slope(x, low, high)));
  }
};

using piecewise = Family<Relu, Prelu, LeakyRelu, AtLeast, AtMost, Between, Clip, SmoothL1, SmoothL1Loss, AbsFlatAtNan,
                         CopysignFlatAtZero, ClipFlatAtBounds>;
template <> inline constexpr bool kIsLight<piecewise> = true;

}  // namespace gradops::rules
