#include "ops/patch/stabilize/symptoms.h"

namespace gradops::ops::stabilize {

Sign sign_of(Symptom symptom, double scale, bool is_shifted, Arguments arguments, const Tensor& written) {
  const at::ScalarType type = written.scalar_type();
  // A result of 2^-7 beside 1 has lost seven bits, and so has an error of 2^-17 in float32. The half types can spare
  // four.
  const double small = written.element_size() == 2 ? 0x1p-4 : 0x1p-7;
  // Slopes square a number, and subnormal ones lose digits. So the safe exponents are fewer than the type has.
  const int most = type == at::kDouble ? 1022 : type == at::kHalf ? 14 : 126;
  const auto power = [=](double share) { return std::exp2(std::floor(most * share)); };
  const double size = std::abs(scale), far_log = size * std::log(power(0.75));
  const auto operand = [&](size_t k) {
    return arguments[k].isTensor() && arguments[k].toTensor().is_floating_point() ? arguments[k].toTensor() : Tensor();
  };
  const Tensor divisor = operand(arguments.size() > 1 && arguments[1].isTensor());
  switch (symptom) {
    using enum Symptom;
    case kCancelled:
      return {written, is_shifted ? singular::kNan : singular::Magnitudes{0, size * small}};
    case kLogOfTail:
      return {written, {-size * std::log(small), is_shifted ? math::kNan : size * small}};
    case kLogOutOrCancelled:
      if (!is_shifted) return {written, {far_log, size * small}};
      [[fallthrough]];
    case kLogOutOfRange:
      return {written, {far_log, math::kNan}};
    case kRootOutOfRange:
      return {written, {power(0.49) * 2, 1 / power(0.42)}};
    case kDivisorOutOfRange:
      return {divisor, {power(0.5), 1 / power(0.5)}};
    case kDivisorLarge:
      return {divisor, {1 / small, math::kInfinity}};
    case kOperandSmall:
      return {operand(0), {0, small}};
    case kNumeratorSmall:  // the slope cancels to the size of x, from terms of the size 1 / x
      return {arguments.size() > 1 && arguments[1].isTensor() ? operand(0) : Tensor(), {0, 0.25}};
    case kOperandSaturated:  // torch's slope has an epsilon of 1e-12
      return {operand(0), {1 - small, std::max(0x1p-16, 1 / power(0.9))}};
    case kOperandNearOne:
      return {operand(0), {1 - small, math::kInfinity}};
    case kOperandInfinite:
      return {operand(0), singular::kInfinite};
    case kNan:
      return {written, singular::kNan};
    default:
      return {};
  }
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
