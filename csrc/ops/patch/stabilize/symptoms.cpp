#include "ops/patch/stabilize/symptoms.h"

namespace gradops::ops::stabilize {

std::pair<Subject, singular::Magnitudes> range_of(Symptom symptom, double scale, bool is_shifted, at::ScalarType type) {
  using enum Subject;
  // A result of 2^-7 beside 1 has lost seven bits, and so has an error of 2^-17 in float32. The half types can spare
  // four.
  const double small = c10::elementSize(type) == 2 ? 0x1p-4 : 0x1p-7;
  // Slopes square a number, and subnormal ones lose digits. So the safe exponents are fewer than the type has.
  const int most = type == at::kDouble ? 1022 : type == at::kHalf ? 14 : 126;
  const auto power = [=](double share) { return std::exp2(std::floor(most * share)); };
  const double size = std::abs(scale), far_log = size * std::log(power(0.75));
  switch (symptom) {
    using enum Symptom;
    case kCancelled:
      return {kResult, is_shifted ? singular::kNan : singular::Magnitudes{0, size * small}};
    case kLogOfTail:
      return {kResult, {-size * std::log(small), is_shifted ? math::kNan : size * small}};
    case kLogOutOrCancelled:
      if (!is_shifted) return {kResult, {far_log, size * small}};
      [[fallthrough]];
    case kLogOutOfRange:
      return {kResult, {far_log, math::kNan}};
    case kRootOutOfRange:
      return {kResult, {power(0.49) * 2, 1 / power(0.42)}};
    case kDivisorOutOfRange:
      return {kDivisor, {power(0.5), 1 / power(0.5)}};
    case kDivisorLarge:
      return {kDivisor, {1 / small, math::kInfinity}};
    case kOperandSmall:
      return {kOperand, {0, small}};
    case kNumeratorSmall:  // the slope cancels to the size of x, from terms of the size 1 / x
      return {kNumerator, {0, 0.25}};
    case kOperandSaturated:  // torch's slope has an epsilon of 1e-12
      return {kOperand, {1 - small, std::max(0x1p-16, 1 / power(0.9))}};
    case kOperandNearOne:
      return {kOperand, {1 - small, math::kInfinity}};
    case kOperandInfinite:
      return {kOperand, singular::kInfinite};
    case kNan:
      return {kResult, singular::kNan};
    default:
      return {};
  }
}

Sign sign_of(Symptom symptom, double scale, bool is_shifted, Arguments arguments, const Tensor& written) {
  const auto [subject, range] = range_of(symptom, scale, is_shifted, written.scalar_type());
  const bool has_two = arguments.size() > 1 && arguments[1].isTensor();
  if (subject == Subject::kResult) return {written, range};
  const IValue& x = arguments[subject == Subject::kDivisor && has_two];
  const bool is_seen = subject != Subject::kNone && (subject != Subject::kNumerator || has_two) && x.isTensor() &&
                       x.toTensor().is_floating_point();
  return {is_seen ? x.toTensor() : Tensor(), range};
}

Term is_within(const Term& x, singular::Magnitudes range) {
  using heads::is_less, heads::where;
  const Term size = heads::abs(x), is_number = heads::equals(x, x);
  if (std::isnan(range.from)) return where(is_number, 0, 1);
  if (std::isnan(range.to)) return where(is_less(size, range.from), 0, 1);
  const Term is_below = is_less(size, range.from), is_above = is_less(range.to, size);
  return range.from > range.to ? where(is_below, where(is_above, 0, 1), 1)
                               : where(is_below, 0, where(is_above, 0, is_number));
}

}  // namespace gradops::ops::stabilize
