// Each symptom, as a range of magnitudes in the result or an operand of a formula's last call.
#pragma once

#include "ops/patch/stabilize/identities.h"
#include "ops/singular/peek.h"

namespace gradops::ops::stabilize {

struct Sign {
  Tensor subject;  // undefined if every entry has the symptom
  singular::Magnitudes range;
};

enum class Subject { kNone, kResult, kOperand, kNumerator, kDivisor };

// `scale` is the factor outside the pattern. `is_shifted` for the logarithm of a multiple, which is as good as it can
// be near 0.
std::pair<Subject, singular::Magnitudes> range_of(Symptom symptom, double scale, bool is_shifted, at::ScalarType type);
Sign sign_of(Symptom symptom, double scale, bool is_shifted, Arguments arguments, const Tensor& written);

// 1 where the magnitude of x is in the range.
Term is_within(const Term& x, singular::Magnitudes range);

}  // namespace gradops::ops::stabilize
