// x^y and x 2^y, with their partial derivatives.
#pragma once

#include "exp.h"
#include "log.h"

namespace gradops::math {

template <class V> struct PowerAndPartials {
  V value, by_base, by_exponent;
};

// For a positive finite base. Each result is scaled last, since x^y may be out of range where a partial is not.
template <class V> GRADOPS_INLINE PowerAndPartials<Scaled<V>> scaled_power(Scaled<V> base, Wide<V> y) {
  const Wide<V> log = log_wide(base);
  const auto [fraction, exponent] = exp_scaled_faithfully(clamp_size(log * y, kFarExpLimit<V>));
  const V lift = select(abs(y.high) < V::epsilon, V::fraction_bits, 0);  // keeps a subnormal y's product normal
  // This overflows only for a y so large that the exponent alone decides the result.
  const V slope = clamp(fraction / base.fraction * (y.high * power_of_two(lift)), -V::huge, V::huge);
  return {{fraction, exponent}, {slope, exponent - base.exponent - lift}, {fraction * log.high, exponent}};
}

template <class V> GRADOPS_INLINE PowerAndPartials<V> power_of_positive(Scaled<V> base, Wide<V> y) {
  const auto [value, by_base, by_exponent] = scaled_power(base, y);
  return {scale_far(value.fraction, value.exponent), scale_far(by_base.fraction, by_base.exponent),
          scale_far(by_exponent.fraction, by_exponent.exponent)};
}

// C's pow at zero, infinite and NaN arguments, for a base >= 0.
template <class V> GRADOPS_INLINE V power_at_edge(V base, V y) {
  const V direction = (base - 1) * y;
  return select((base == 1) | (y == 0), 1, select(direction > 0, kInfinity, select(direction < 0, 0, kNan)));
}

// The slow path, for zero, infinite and NaN arguments, and subnormal or negative bases. Bit-identical in other lanes.
template <class V> GRADOPS_OUTLINE PowerAndPartials<V> power_anywhere(V x, Wide<V> wide_y) {
  const V size = abs(x), y = wide_y.high;
  PowerAndPartials<V> result = power_of_positive(split(size), wide_y);
  const auto edge = ~((size > 0) & is_finite(size) & is_finite(y));
  if (any(edge)) {
    const V value = power_at_edge(size, y), lowered = power_at_edge(size, y - 1);
    // A power of 0 makes the partial 0 even if the other factor is infinite, as in the limit. So does y = 0.
    const V by_base = select((y == 0) | (lowered == 0), 0, y * lowered);
    const V by_exponent = select((value == 0) | ((size == 0) & (y == 0)), 0, value * log_outlined(size));
    result = {select(edge, value, result.value), select(edge, by_base, result.by_base),
              select(edge, by_exponent, result.by_exponent)};
  }
  const auto whole = is_whole(y), even = is_whole(0.5 * y);
  const V invalid = select((x < 0) & is_finite(x) & ~whole, kNan, 1);
  return {flip_sign(result.value, select(whole & ~even, x, 1)) * invalid,
          flip_sign(result.by_base, select(even, x, 1)) * invalid, select(x < 0, kNan, result.by_exponent)};
}

// exp(-limit) times epsilon is normal. So no result needs scaling while |log x^y| + |log x| is under it.
template <class V> constexpr double kPlainPowerLimit = V::is_single ? 70 : 670;

template <class V> GRADOPS_INLINE PowerAndPartials<V> power(V x, Wide<V> y) {
  if (!all(is_positive_normal(x) & is_finite(y.high))) [[unlikely]]
    return power_anywhere(x, y);
  const Wide<V> log = log_wide(split_normal(x)), product = log * y;
  const auto in_range = abs(product.high) + abs(log.high) < kPlainPowerLimit<V>;
  const auto plain = in_range & ((abs(y.high) > V::epsilon) | (y.high == 0));
  if (!all(plain)) [[unlikely]]
    return power_of_positive(split_normal(x), y);  // bit-identical in the plain lanes
  const auto [fraction, exponent] = exp_scaled_faithfully(product);
  const V value = fraction * power_of_two(exponent);
  return {value, value / x * y.high, value * log.high};
}

// x 2^y where 2^y alone is out of range, or y is not finite. Inline, so that a pass computes only its own results.
template <class V> GRADOPS_INLINE PowerAndPartials<V> ldexp_anywhere(V x, V y) {
  const Scaled<V> power = exp2_scaled(clamp(y, -4 * V::bias, 4 * V::bias)), parts = split(abs(x));
  const auto regular = (x != 0) & is_finite(x);
  const V fraction = select(regular, flip_sign(parts.fraction, x), x) * power.fraction;
  const V exponent = select(regular, power.exponent + parts.exponent, 0);
  return {scale_far(fraction, exponent), scale_far(power.fraction, power.exponent),
          scale_far(fraction * kLn2, exponent)};
}

// x 2^y. `by_base` is the partial in x.
template <class V> GRADOPS_INLINE PowerAndPartials<V> ldexp(V x, V y) {
  const auto [fraction, exponent] = exp2_scaled(y);
  const V power = fraction * power_of_two(exponent);
  const PowerAndPartials<V> result{x * power, power, x * (power * kLn2)};
  const auto moderate = abs(y) < V::bias - 3;  // 2^y ln 2 is normal
  if (all(moderate)) [[likely]]
    return result;
  const PowerAndPartials<V> far = ldexp_anywhere(x, y);
  return {select(moderate, result.value, far.value), select(moderate, result.by_base, far.by_base),
          select(moderate, result.by_exponent, far.by_exponent)};
}

}  // namespace gradops::math
