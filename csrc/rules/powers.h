// Powers with a variable exponent.
#pragma once

#include "../math/power.h"
#include "exponential.h"
#include "roots.h"

namespace gradops::rules {

// x^(y - k), with the difference exact. Pow's derivatives of all orders are made of these.
struct LoweredPow {
  static constexpr Info info{
      .name = "_lowered_pow", .operands = {"x", "y"}, .parameters = {{"k"}}, .has_half_kernels = false};
  // Only higher derivatives come here, so one outlined copy serves all passes.
  template <class V> GRADOPS_INLINE static math::PowerAndPartials<V> all(V x, V y, V k) {
    return math::power_anywhere(x, math::exact_sum(y, -k));
  }
  GRADOPS_FORMULA V value(V x, V y, V k) { return all(x, y, k).value; }
  GRADOPS_FORMULA Partials<V> slope(V x, V y, V k) {
    const auto power = all(x, y, k);
    return {power.by_base, power.by_exponent};
  }
  GRADOPS_PARTIAL Far<V> far_slope(V x, V y, V k) {
    const math::Wide<V> exponent = math::exact_sum(y, -k);
    const auto power = math::scaled_power(math::split(abs(x)), exponent);
    const Far<V> by_base = Far(power.by_base) * Far(select((x < 0) & math::is_whole(0.5 * exponent.high), -1, 1));
    return only_where(x != 0, kOperand == 0 ? by_base : Far(power.by_exponent));
  }
  GRADOPS_SYMBOLIC Hessian<E> curvature(E x, E y, E k) {
    const E log = value_of<Log>(x);
    return {chain(y - k, slope_of<LoweredPow, 0>(x, y, k + 1)),
            value_of<LoweredPow>(x, y, k + 1) + chain(slope_of<LoweredPow, 0>(x, y, k), log),
            chain(slope_of<LoweredPow, 1>(x, y, k), log)};
  }
};

struct Pow {
  static constexpr Info info{.name = "pow",
                             .operands = {"x", "y"},
                             .aliases = {"power"},
                             .complex = true,
                             .autocast = Autocast::kFloat32OnCuda,
                             .in_place = true};
  GRADOPS_FORMULA V value(V x, V y) { return math::power<V>(x, {y, 0}).value; }
  GRADOPS_FORMULA Partials<V> slope(V x, V y) {
    const auto power = math::power<V>(x, {y, 0});
    return {power.by_base, power.by_exponent};
  }
  GRADOPS_PARTIAL Far<V> far_slope(V x, V y) { return LoweredPow::far_slope<kOperand>(x, y, V(0)); }
  GRADOPS_SYMBOLIC Hessian<E> curvature(E x, E y) { return LoweredPow::curvature(x, y, E(0)); }
  // The rule whose cheaper kernels serve when y is this Python number.
  static const char* shortcut(double y) {
    if (y == 2) return Square::info.name;
    if (y == 3) return Cube::info.name;
    if (y == 0.5) return Sqrt::info.name;
    if (y == -0.5) return Rsqrt::info.name;
    if (y == -1) return Reciprocal::info.name;
    return y == -2 ? InverseSquare::info.name : nullptr;
  }
};

// x 2^(kSign y)
template <class Rule, int kSign> struct Shift {
  GRADOPS_FORMULA V value(V x, V y) { return math::ldexp(x, kSign * y).value; }
  GRADOPS_FORMULA Partials<V> slope(V x, V y) {
    const auto shifted = math::ldexp(x, kSign * y);
    return {shifted.by_base, kSign * shifted.by_exponent};
  }
  GRADOPS_PARTIAL Far<V> far_slope(V x, V y) {
    const Far<V> power = math::exp2_scaled(math::clamp(kSign * y, -4 * V::bias, 4 * V::bias));
    return kOperand == 0 ? power : kSign * math::kLn2 * Far(x) * power;
  }
  // The factor ln 2 scales x and not the result, which might already have overflowed.
  GRADOPS_SYMBOLIC Hessian<E> curvature(E x, E y) {
    return {0, slope_of<Rule, 1>(E(1), y), slope_of<Rule, 1>(kSign * math::kLn2 * x, y)};
  }
};

struct Ldexp : Shift<Ldexp, 1> {
  static constexpr Info info{
      .name = "ldexp", .operands = {"x", "y"}, .reads = {kY, kBoth}, .complex = true, .crowds_registers = true};
};

// As in torch, an integer shift by a negative count or by the type's width shifts all bits out.
struct BitwiseLeftShift : Shift<BitwiseLeftShift, 1> {
  static constexpr Info info{.name = "bitwise_left_shift", .operands = {"x", "y"}, .reads = {kY, kBoth}};
  GRADOPS_INLINE static int64_t integer(int64_t x, int64_t y) {
    return y < 0 || y > 63 ? 0 : static_cast<int64_t>(static_cast<uint64_t>(x) << y);
  }
};

struct BitwiseRightShift : Shift<BitwiseRightShift, -1> {
  static constexpr Info info{.name = "bitwise_right_shift", .operands = {"x", "y"}, .reads = {kY, kBoth}};
  GRADOPS_INLINE static int64_t integer(int64_t x, int64_t y) { return x >> (y < 0 || y > 63 ? 63 : y); }
};

using powers = Family<LoweredPow, Pow, Ldexp, BitwiseLeftShift, BitwiseRightShift>;

}  // namespace gradops::rules
