// The functions that are applied to eigenvalues, and their divided differences. docs/linalg.md has the formulas.
#pragma once

#include "math/exp.h"
#include "math/power.h"

namespace gradops::kernels::matrices {

// kRoot and kSkew (the polar factor) are differentiated by solving a Sylvester equation. They take the eigenvalues of
// that equation's matrix, and support only the first divided difference.
enum FunctionKind { kRoot, kSkew, kLog, kExp, kPower };

template <class V> struct ScalarFunction {
  int kind;
  double p;  // the exponent of kPower, and else 0

  GRADOPS_INLINE bool takes_negatives() const { return kind == kExp || (kind == kPower && p == ::rint(p)); }

  // NaN outside the domain, and at a pole.
  GRADOPS_OUTLINE V operator()(V x) const {
    if (kind == kExp) return math::exp(x);
    if (kind == kLog) return select(x == 0, math::kNan, math::log(x));
    if (kind != kPower) return sqrt(x);
    return select((x == x) & ((x != 0) | (V(p) >= 0)), power(x, p), math::kNan);
  }

  // The per-point value that difference() needs. For a power it is x^(p - 1), which may be in range where x^p is not.
  GRADOPS_INLINE V prepared(V x) const { return kind == kPower ? power(x, p - 1) : kind > kSkew ? (*this)(x) : V(0); }

  // (f(a) - f(b)) / (a - b), and its limit.
  GRADOPS_INLINE V difference(V a, V of_a, V b, V of_b) const {
    return kind == kRoot || kind == kSkew ? 1 / (a + b) : difference_of_others(a, of_a, b, of_b);
  }

  // Whether series() converges fast on [low, high]: like 4^-j for a power, and 1 / j! for the exponential. Always used
  // past a polynomial's degree: it is exactly 0 there, while a difference quotient would magnify rounding errors.
  GRADOPS_INLINE typename V::Mask are_close(V low, V high, int order) const {
    if (kind == kPower && takes_negatives() && p >= 0 && p < order) return low <= high;
    if (kind == kExp) return high - low <= 2;
    return (high - low) * (::fabs(p) > 4 ? ::fabs(p) : 4) <= abs(high + low);
  }

  // The divided difference at order + 1 rising points. It is the sum of Taylor's coefficients, from that order on,
  // times the complete symmetric polynomials of the points (McCurdy, Ng and Parlett 1984, Math. Comp. 43).
  template <int kMostPoints> GRADOPS_INLINE V series(const V* points, int order) const {
    const V centre = 0.5 * points[0] + 0.5 * points[order];
    const V over_unit = kind == kExp ? V(1) : select(centre == 0, 0, 1 / centre);
    const auto ratio = [&](int j) { return (kind == kExp ? 1 : p - j) / (j + 1); };
    double coefficient = kind == kPower ? p : 1;
    for (int j = 1; j < order; ++j) coefficient *= ratio(j);
    if (coefficient == 0) return 0;
    V sums[kMostPoints], total = 1;
    for (int k = 0; k <= order; ++k) sums[k] = 1;
    for (int m = 0; m < (V::is_single ? 22 : 40); ++m) {  // 4^-m C(m + 7, 7) is then under epsilon
      const V step = over_unit * ratio(order + m);
      V before = 0;
      for (int k = 0; k <= order; ++k) before = sums[k] = fma((points[k] - centre) * step, sums[k], before);
      total = total + before;
    }
    return total * coefficient * (kind == kExp ? (*this)(centre) : power(centre, p - order));
  }

 private:
  GRADOPS_OUTLINE static V power(V x, double exponent) {
    return math::power(x, math::wide_constant<V>(exponent, 0)).value;
  }

  // Each is a value times an expm1 or a log1p of the gap, so nothing cancels.
  GRADOPS_OUTLINE V difference_of_others(V a, V of_a, V b, V of_b) const {
    const auto swaps = kind == kExp ? a < b : abs(a) < abs(b);
    const V far = select(swaps, b, a), near = select(swaps, a, b), gap = far - near;
    const V of_far = select(swaps, of_b, of_a), of_near = select(swaps, of_a, of_b);
    if (kind == kExp) return of_far * select(gap == 0, 1, -math::expm1(-gap) / gap);
    const V excess = gap / near;
    const auto is_plain = ~math::is_positive_normal(excess);  // the signs differ, or the ratio is out of range
    const V log_ratio = math::log1p(select(is_plain, 1, excess));
    if (kind == kLog) return select(gap == 0, 1 / far, select(is_plain, of_far - of_near, log_ratio) / gap);
    if (p == 0) return 0;
    const V upper = of_far * (far / gap), lower = select(near == 0, 0, of_near * (near / gap));
    const V shrink = math::expm1(-::fabs(p) * log_ratio);
    const V close = p > 0 ? of_far * (far / gap * -shrink) : of_near * (near / gap * shrink);
    return select(gap == 0, p * of_far, select(is_plain, upper - lower, close));
  }
};

// A negative eigenvalue counts as 0 if it is within this fraction of the largest one. The first term is the solver's
// error, and the second that of an input which was rounded to a half type.
GRADOPS_INLINE double rounding_of_eigenvalues(int n, double epsilon, double epsilon_of_half) {
  return (n + 8) * epsilon + ::sqrt(static_cast<double>(n)) * epsilon_of_half;
}

}  // namespace gradops::kernels::matrices
