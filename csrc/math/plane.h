// The length of a vector in the plane and its quotients, with no overflow or underflow on the way.
#pragma once

#include "math/basic.h"

namespace gradops::math {

template <class V> struct Point {
  V x, y;
};

template <class V> GRADOPS_INLINE V sum_of_squares(Point<V> p) { return fma(p.x, p.x, p.y * p.y); }

// Above tiny / epsilon, a square that was subnormal has lost nothing that shows in the sum.
template <class V> GRADOPS_INLINE typename V::Mask is_safe_sum(V squares) {
  return (squares >= V::tiny / V::epsilon) & (squares <= V::huge);
}

// point * 2^exponent, with the larger coordinate near 1. The origin stays. An infinite point keeps its direction,
// and gets an exponent that overflows.
template <class V> struct ScaledPoint {
  Point<V> point;
  V exponent;
};

template <class V> GRADOPS_OUTLINE ScaledPoint<V> scale_to_unit(Point<V> p) {
  const auto x_infinite = abs(p.x) == kInfinity, y_infinite = abs(p.y) == kInfinity, far = x_infinite | y_infinite;
  const V exponent = split(clamp(max(abs(p.x), abs(p.y)), V::tiny, V::huge)).exponent;
  return {{select(far, select(x_infinite, sign(p.x), 0 * p.x), scale(p.x, -exponent)),
           select(far, select(y_infinite, sign(p.y), 0 * p.y), scale(p.y, -exponent))},
          select(far, 2 * (V::bias - 1), exponent)};
}

template <class V> GRADOPS_INLINE V length(Point<V> p) {
  const V squares = sum_of_squares(p), result = sqrt(squares);
  const auto safe = is_safe_sum(squares);
  if (all(safe)) [[likely]]
    return result;
  const auto [unit, exponent] = scale_to_unit(p);
  const auto infinite = (abs(p.x) == kInfinity) | (abs(p.y) == kInfinity);  // C's hypot: even beside a NaN
  return select(safe, result, select(infinite, kInfinity, scale(sqrt(sum_of_squares(unit)), exponent)));
}

// p / |p|^kPower for a power of 1 or 2, and 0 at the origin.
template <int kPower, class V> GRADOPS_INLINE Point<V> over_length(Point<V> p) {
  V squares = sum_of_squares(p);
  const auto safe = is_safe_sum(squares);
  const auto divide = [](Point<V> q, V sum) -> Point<V> {
    const V divisor = kPower == 1 ? sqrt(sum) : sum;
    return {q.x / divisor, q.y / divisor};
  };
  const Point<V> result = divide(p, squares);
  if (all(safe)) [[likely]]
    return result;
  const auto [unit, exponent] = scale_to_unit(p);
  squares = sum_of_squares(unit);
  Point<V> rescued = divide(unit, select(squares == 0, 1, squares));
  if constexpr (kPower == 2) rescued = {scale(rescued.x, -exponent), scale(rescued.y, -exponent)};
  return {select(safe, result.x, rescued.x), select(safe, result.y, rescued.y)};
}

}  // namespace gradops::math
