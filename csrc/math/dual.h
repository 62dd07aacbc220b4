// A number with its derivatives in two directions, for formulas whose partials have no closed form.
#pragma once

#include "basic.h"

namespace gradops::math {

template <class V> struct Dual {
  using R = typename V::R;
  static constexpr bool is_single = V::is_single, is_for_halves = false;
  V value, first, second;

  GRADOPS_INLINE Dual(double constant) : value(constant), first(0), second(0) {}
  GRADOPS_INLINE Dual(V value, V first, V second) : value(value), first(first), second(second) {}

  using D = Dual;
  GRADOPS_INLINE friend D operator-(D a) { return {-a.value, -a.first, -a.second}; }
  GRADOPS_INLINE friend D operator+(D a, D b) { return {a.value + b.value, a.first + b.first, a.second + b.second}; }
  GRADOPS_INLINE friend D operator-(D a, D b) { return {a.value - b.value, a.first - b.first, a.second - b.second}; }
  GRADOPS_INLINE friend D operator*(D a, D b) {
    return {a.value * b.value, fma(a.first, b.value, a.value * b.first), fma(a.second, b.value, a.value * b.second)};
  }
  GRADOPS_INLINE friend D operator/(D a, D b) {
    const V q = a.value / b.value;
    return {q, fma(-q, b.first, a.first) / b.value, fma(-q, b.second, a.second) / b.value};
  }
  GRADOPS_INLINE friend D fma(D a, D b, D c) {
    return {fma(a.value, b.value, c.value), fma(a.first, b.value, fma(a.value, b.first, c.first)),
            fma(a.second, b.value, fma(a.value, b.second, c.second))};
  }
  GRADOPS_INLINE friend D select(typename V::Mask mask, D a, D b) {
    return {select(mask, a.value, b.value), select(mask, a.first, b.first), select(mask, a.second, b.second)};
  }
};

// Without its derivatives, if it has any.
template <class V> GRADOPS_INLINE V plain(V x) { return x; }
template <class V> GRADOPS_INLINE V plain(Dual<V> x) { return x.value; }

}  // namespace gradops::math
