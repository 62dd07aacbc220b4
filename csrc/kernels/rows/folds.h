// The two ways to fold a row into a number.
#pragma once

#include "math/wide.h"

namespace gradops::kernels::rows {

constexpr int kMostValues = 4;

template <class V, int N> struct Values {
  static_assert(N <= kMostValues);
  static constexpr int kCount = N;
  V at[N];
};

template <class V, class... Rest> GRADOPS_INLINE Values<V, 1 + sizeof...(Rest)> values(V first, Rest... rest) {
  return {{first, V(rest)...}};
}

template <class Result> GRADOPS_INLINE Result filled(double x) {
  Result result;
  GRADOPS_ALWAYS_UNROLL
  for (int k = 0; k < Result::kCount; ++k) result.at[k] = x;
  return result;
}

// `combine` is a plain sum, for a few terms. `add` is a compensated sum, for any number of them.
struct Sum {
  static constexpr double kIdentity = 0;
  template <class V> GRADOPS_INLINE static V combine(V total, V term) { return total + term; }
  template <class V> GRADOPS_INLINE static math::Wide<V> add(math::Wide<V> total, V term) {
    const math::Wide<V> sum = math::exact_sum(total.high, term);
    return {sum.high, total.low + sum.low};
  }
  template <class V> GRADOPS_INLINE static V result(math::Wide<V> total) {
    return select(math::is_finite(total.high), total.high + total.low, total.high);
  }
};

// Skips NaN, which the sums that follow will see.
struct Max {
  static constexpr double kIdentity = -math::kInfinity;
  template <class V> GRADOPS_INLINE static V combine(V total, V term) { return max(term, total); }
  template <class V> GRADOPS_INLINE static math::Wide<V> add(math::Wide<V> total, V term) {
    return {combine(total.high, term), 0};
  }
  template <class V> GRADOPS_INLINE static V result(math::Wide<V> total) { return total.high; }
};

}  // namespace gradops::kernels::rows
