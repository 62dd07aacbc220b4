// How a quantile t of Student's distribution moves with df. Through the Beta distribution, that is a difference which
// cancels by 4 df / (1 + t^2).
#pragma once

#include "incomplete_beta.h"

namespace gradops::math {

template <class V> struct StudentSlope {
  typename V::Mask serves;
  Far<V> of_log_t;
};

// g = d log|t| / d df is a power series in y = t^2 / (df + t^2), the point's second coordinate. The continuity equation
// gives its coefficients: (df + 2 k - 1) g(k - 1) = (2 k + 1) g(k) - h(k), with h(1) = -1 / (2 df) and else
// h(k) = 1 / (2 k). That is run downwards, from g(k) = -1 / (2 df (k + (df + 1) / (df + 2))), which is off by about
// 1 / (k df)^2. Each step shrinks the error by (2 k + 1) / (df + 2 k - 1), to an ulp from kLeastDf on. The series
// serves for y <= 1/2, where y^terms is under an ulp. `limited` is df, or any number beyond which df^2 g is constant.
template <class V> GRADOPS_OUTLINE StudentSlope<V> student_quantile_slope(V df, V limited, BetaPoint<V> point) {
  constexpr int terms = V::is_single ? 28 : 88;
  constexpr double kLeastDf = by_type<V>(7, 16);
  const auto serves = (df >= kLeastDf) & ~point.is_x;
  if (!any(serves)) return {serves, {0, 0}};
  const V y = point.small.value();
  V coefficient = -0.5 / (terms + (limited + 1) / (limited + 2)), sum = coefficient;  // both times df
  GRADOPS_NO_UNROLL
  for (int k = terms; k > 1; --k) {
    coefficient = fma(coefficient, 2 * k + 1, limited * (-0.5 / k)) / (limited + (2 * k - 1));
    sum = fma(sum, y, coefficient);
  }
  sum = fma(sum, y, fma(coefficient, 3, 0.5) / (limited + 1));
  return {serves, Far(sum * limited) / Far(df) / Far(df)};
}

}  // namespace gradops::math
