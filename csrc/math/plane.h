// The length of a vector in the plane and its quotients, with no overflow or underflow on the way.
#pragma once

#include "basic.h"

namespace gradops::math {

template <class V> struct Point {
  V x, y;
};

template <class V> GRADOPS_INLINE V sum_of_squares(Point<V> p) { return fma(p.x, p.x, p.y * p.y); }

// Above tiny / epsilon, the underflow of either square is too small to change the sum.
template <class V> GRADOPS_INLINE typename V::Mask is_safe_sum(V squares) {
  return (squares >= V::tiny / V::epsilon) & (squares <= V::huge);
}

// The power of two that brings the larger coordinate near 1, and its inverse. Both are normal.
template <class V> struct Unit {
  V size, inverse;

  GRADOPS_INLINE explicit Unit(Point<V> p)
      : size(V::from_bits(clamp(max(abs(p.x), abs(p.y)), V::tiny, 1 / V::tiny).bits() & V(kInfinity).bits())),
        inverse(V::from_bits(V(2 / V::tiny).bits() - size.bits())) {}
  GRADOPS_INLINE Point<V> measure(Point<V> p) const { return {p.x * inverse, p.y * inverse}; }
};

template <class V> GRADOPS_INLINE typename V::Mask is_infinite(Point<V> p) {
  return (abs(p.x) == kInfinity) | (abs(p.y) == kInfinity);
}

template <class V> GRADOPS_OUTLINE V length_anywhere(Point<V> p) {
  const Unit<V> unit(p);
  return select(is_infinite(p), kInfinity, sqrt(sum_of_squares(unit.measure(p))) * unit.size);  // even beside a NaN
}

template <class V> GRADOPS_INLINE V length(Point<V> p) {
  const V squares = sum_of_squares(p), result = sqrt(squares);
  const auto safe = is_safe_sum(squares);
  if (all(safe)) [[likely]]
    return result;
  return select(safe, result, length_anywhere(p));
}

template <int kPower, class V> GRADOPS_INLINE Point<V> over_root(Point<V> p, V squares) {
  const V divisor = kPower == 1 ? sqrt(squares) : squares;
  return {p.x / divisor, p.y / divisor};
}

// An infinite point keeps its direction.
template <int kPower, class V> GRADOPS_OUTLINE Point<V> over_length_anywhere(Point<V> p) {
  const Unit<V> unit(p);
  Point<V> near = unit.measure(p);
  V factor = kPower == 1 ? 1 : unit.inverse;
  if (const auto far = is_infinite(p); any(far)) {
    near = {select(far, select(abs(p.x) == kInfinity, sign(p.x), 0 * p.x), near.x),
            select(far, select(abs(p.y) == kInfinity, sign(p.y), 0 * p.y), near.y)};
    if constexpr (kPower == 2) factor = select(far, 0, factor);
  }
  const Point<V> result = over_root<kPower>(near, max(V(V::tiny), sum_of_squares(near)));
  return {result.x * factor, result.y * factor};
}

// p / |p|^kPower for a power of 1 or 2, and 0 at the origin.
template <int kPower, class V> GRADOPS_INLINE Point<V> over_length(Point<V> p) {
  const V squares = sum_of_squares(p);
  const auto safe = is_safe_sum(squares);
  const Point<V> result = over_root<kPower>(p, squares);
  if (all(safe)) [[likely]]
    return result;
  const Point<V> rescued = over_length_anywhere<kPower>(p);
  return {select(safe, result.x, rescued.x), select(safe, result.y, rescued.y)};
}

}  // namespace gradops::math
