// Logarithms.
#pragma once

#include "fitted.h"
#include "wide.h"

namespace gradops::math {

// log(1 + f) = 2 atanh(s), and 2 s = f - s f. In double the one division saves about half of the terms.
template <class V, class Tail> GRADOPS_INLINE V log1p_by_atanh(V f, Tail tail) {
  const V s = f / (2 + f), z = s * s;
  return fma(s, fma(z, tail(z), -f), f);
}

// log(1 + f) for 1 + f in [sqrt(1/2), sqrt(2)].
template <class V> GRADOPS_INLINE V log1p_reduced(V f) {
  if constexpr (V::is_single) {
    return fma(f * f, fitted::log1p_tail(f), f);
  } else {
    return log1p_by_atanh(f, [](V z) GRADOPS_LAMBDA { return fitted::atanh_tail(z); });
  }
}

// log(1 + x) for x in [0, 1].
template <class V> GRADOPS_INLINE V log1p_unit(V x) {
  if constexpr (V::is_single) {
    return fma(x * x, fitted::log1p_unit_tail(x), x);
  } else {
    return log1p_by_atanh(x, [](V z) GRADOPS_LAMBDA { return fitted::atanh_third_tail(z); });
  }
}

// log(x) = exponent ln 2 + rest. For x that is not positive and finite, `rest` is the whole result.
template <class V> struct LogParts {
  V exponent, rest;
};

// What any logarithm gives at 0, infinity, NaN or a negative x.
template <class V> GRADOPS_INLINE V log_at_edge(V x) { return select(x == 0, -kInfinity, select(x > 0, x, kNan)); }

template <class V> GRADOPS_OUTLINE LogParts<V> log_parts_anywhere(V x) {
  const auto [fraction, exponent] = split(x);
  return {exponent, select((x > 0) & (x <= V::huge), log1p_reduced(fraction - 1), log_at_edge(x))};
}

template <class V> GRADOPS_INLINE LogParts<V> log_parts(V x) {
  if (!all_positive_normal(x)) [[unlikely]]
    return log_parts_anywhere(x);  // bit-identical in the lanes that are normal
  const auto [fraction, exponent] = split_normal(x);
  return {exponent, log1p_reduced(fraction - 1)};
}

template <class V> GRADOPS_INLINE V log(V x) {
  const auto [exponent, rest] = log_parts(x);
  return fma(exponent, kLn2, rest);
}

// log(x) for x = 1 - small. Uses `small` where it is in the polynomial's range, since x has lost its low digits.
template <class V> GRADOPS_INLINE V log_of_complement(V x, V small) {
  const auto direct = small < 0.29;
  const auto [fraction, exponent] = split(x);
  const V y = fma(select(direct, 0, exponent), kLn2, log1p_reduced(select(direct, -small, fraction - 1)));
  return select(x > 0, y, log_at_edge(x));
}

template <class V> GRADOPS_INLINE V log2(V x) {
  const auto [exponent, rest] = log_parts(x);
  return fma(rest, kLog2E, exponent);
}

template <class V> GRADOPS_INLINE V log10(V x) {
  const auto [exponent, rest] = log_parts(x);
  const Wide<V> log10_of_2 = wide_constant<V>(kLog10Of2, kLog10Of2Rest);
  return fma(exponent, log10_of_2.high, fma(rest, kLog10E, exponent * log10_of_2.low));
}

template <class V> GRADOPS_OUTLINE V log_outlined(V x) { return log(x); }

// Beyond this, 1 + x rounds to x.
template <class V> constexpr double kLog1pLimit = 4 / V::epsilon;

// log(1 + x) for -1 < x <= kLog1pLimit. Only the exponent comes from the rounded sum; the fraction comes from x.
template <class V> GRADOPS_INLINE V log1p_moderate(V x) {
  const V exponent = split_normal(1 + x).exponent, step = power_of_two(-exponent);
  return fma(exponent, kLn2, log1p_reduced(fma(x, step, step - 1)));
}

template <class V> GRADOPS_INLINE V log1p(V x) {
  const V y = copysign(log1p_moderate(x), x);
  const auto usual = (x > -1) & (x <= kLog1pLimit<V>);
  if (!all(usual)) [[unlikely]]
    return select(usual, y, log_outlined(1 + x));
  return y;
}

// log(x) of a split x, with 9 or more extra bits: enough for an exponential of any finite size.
// log(m) = 2 s + 2 s^3 / 3 + ..., with s = (m - 1) / (m + 1). Those two terms are wide; the others are under 2^-12.
template <class V> GRADOPS_INLINE Wide<V> log_wide(Scaled<V> x) {
  if constexpr (V::is_for_halves) {  // float32 has those bits to spare
    return {fma(x.exponent, kLn2, V(log1p_reduced(typename V::Full(x.fraction - 1)))), 0};
  }
  const V f = x.fraction - 1;
  const Wide<V> divisor = exact_ordered_sum(V(2), f);
  const V inverse = 1 / divisor.high, s = f * inverse;
  const V s_low = fma(-s, divisor.low, fma(-s, divisor.high, f)) * inverse;
  const Wide<V> z = exact_product(s, s);
  Wide<V> factor = wide_constant<V>(kTwoThirds, kTwoThirdsRest);
  factor.low = fma(z.high, fitted::atanh_far_tail(z.high), factor.low);
  const Wide<V> higher = z * s * factor;
  const Wide<V> first = exact_ordered_sum(x.exponent * kLn2Head<V>, s + s);
  const Wide<V> second = exact_ordered_sum(first.high, higher.high);
  const V low = fma(s_low, polynomial(z.high, 2, 2, 2), fma(x.exponent, kLn2Tail<V>, first.low + second.low));
  return exact_ordered_sum(second.high, low + higher.low);
}

// log(2^exponent a / b), for an a and a b that are far from the ends of the range.
template <class V> GRADOPS_INLINE Wide<V> log_of_quotient(Wide<V> a, Wide<V> b, V exponent) {
  const V quotient = a.high / b.high, error = fma(-quotient, b.low, fma(-quotient, b.high, a.high) + a.low) / a.high;
  const Scaled<V> parts = split_normal(quotient);
  const Wide<V> y = log_wide<V>({parts.fraction, parts.exponent + exponent});
  return exact_sum(y.high, y.low + error);
}

}  // namespace gradops::math
