// The value and the slopes of each elementwise op, on one float or double, for other people's host or CUDA code.
// Compile with -std=c++20 and without fast-math, and with -ffp-contract=off (nvcc: --fmad=false).
#pragma once

#include <type_traits>

#include "all_rules.h"

#ifdef __FAST_MATH__
#error "gradops' formulas count on each rounding, so they cannot be compiled with fast-math"
#endif

namespace gradops {

// `rest` is the other operands, if there are any, and then all of the op's parameters.
template <class Rule, class T, class... Rest> GRADOPS_INLINE T value(T x, Rest... rest) {
  static_assert(std::is_same_v<T, float> || std::is_same_v<T, double>, "gradops: x must be a float or a double");
  using V = math::Number<T, 1>;
  return Rule::value(V(x), V(rest)...).uniform();
}

// The derivative, or for several operands their partials, as the members x, y and z.
template <class Rule, class T, class... Rest> GRADOPS_INLINE auto slope(T x, Rest... rest) {
  static_assert(std::is_same_v<T, float> || std::is_same_v<T, double>, "gradops: x must be a float or a double");
  using V = math::Number<T, 1>;
  const auto result = Rule::slope(V(x), V(rest)...);
  if constexpr (std::is_same_v<decltype(result), const V>) {
    return result.uniform();
  } else if constexpr (std::is_same_v<decltype(result), const rules::ThreePartials<V>>) {
    return rules::ThreePartials<T>{result.x.uniform(), result.y.uniform(), result.z.uniform()};
  } else {
    return rules::Partials<T>{result.x.uniform(), result.y.uniform()};
  }
}

}  // namespace gradops
