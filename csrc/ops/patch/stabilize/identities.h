// The identities that make formulas stable, and the search for one that applies.
#pragma once

#include "ops/patch/stabilize/term.h"

namespace gradops::ops::stabilize {

// The entries at which a formula, as written, is going wrong.
enum class Symptom {
  kCancelled,          // the result is small beside the numbers that it was computed from
  kLogOutOfRange,      // the operand of a logarithm has overflowed or underflowed, or nearly
  kLogOutOrCancelled,  // or else is close to 1
  kLogOfTail,          // or is small or large enough for a second derivative to cancel
  kRootOutOfRange,     // likewise for a root, or for a square of one
  kDivisorOutOfRange,
  kDivisorLarge,
  kOperandSmall,  // and has lost its digits by cancellation
  kNumeratorSmall,
  kOperandSaturated,  // a probability
  kOperandNearOne,
  kOperandInfinite,
  kNan,
  kAlways,
};

struct Match;

struct Identity {
  enum Flags {
    kOnlyAtSymptoms = 1,      // elsewhere the result is worse than the formula as written, or wrong
    kNeedsDouble = 2,         // its result is an exponential of a difference of large numbers
    kOnlyIfSeen = 4,          // it is not worth its cost where the numbers cannot be looked at
    kIsLength = 8,            // an exact 0 is left to the root itself, which can take a limit
    kIsDirection = 16,        // its slope of 0 is a convention
    kUnchecked = 32,          // its value is that of the operands, which need not be computed again
    kOnlyValue = 64,          // the formula as written has the right derivatives
    kOnlyValueInRange = 128,  // likewise, unless the operand of its logarithm has overflowed or underflowed
  };

  const char *formula, *cure;
  Term pattern, result;
  Symptom symptom;
  int flags = 0;
  bool (*holds)(Match&) = nullptr;  // a further condition. It may bind further variables
};

// What the variables of a pattern stand for.
struct Match {
  const Term& operator[](const Term& variable) const { return *values[int(variable->number)]; }
  void bind(const Term& variable, const Term& value) { values[int(variable->number)] = value; }

  Comparison& same;
  std::array<std::optional<Term>, 10> values;
  // The nodes that matched a pattern's reductions and recorded calls. The result's take their options from the first.
  Terms calls;
};

const std::vector<Identity>& identities();

// Whether it is built from functions whose logarithms are known, and from numbers and weights, so that it is never
// negative.
bool is_positive(const Term& x);
bool is_sum_of_squares(const Term& x);
// Whether it is a tensor with no gradient, which may be a mask or a weight.
bool is_weight(const Term& x);

struct Rewrite {
  const Identity* identity;
  Term result;
  double scale;     // the factor outside the pattern
  bool is_shifted;  // a logarithm of a multiple
};

// By the first identity that matches at the root, and then wherever another does.
std::optional<Rewrite> rewrite(const Term& term, Comparison& same);
// Also if only parts of it match.
Term stable_form(const Term& term, Comparison& same);

}  // namespace gradops::ops::stabilize
