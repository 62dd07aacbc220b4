#include "ops/patch/stabilize/checks.h"

#include "ops/core/types.h"

namespace gradops::ops::stabilize {
namespace checks {

using heads::where, heads::is_less, heads::equals, heads::as_is;

// Of two numbers, and of a relative and an absolute tolerance. NaN is close to itself.
const Head is_close{"is_close", nullptr, [](const Terms& x) {
                      const Term &actual = x[0], &recorded = x[1], allowed = as_is(heads::abs(actual) * x[2]) + x[3];
                      const Term is_near = is_less(heads::abs(actual - recorded),
                                                   where(is_less(heads::abs(actual), math::kInfinity), allowed, 0));
                      return where(equals(actual, actual), where(equals(actual, recorded), 1, is_near),
                                   where(equals(recorded, recorded), 0, 1));
                    }};

}  // namespace checks

// Rounding, and a rescue on the way, may move the last few digits.
Term agrees(const Term& actual, const Term& recorded, at::ScalarType type, bool has_cancelled) {
  const bool is_half = c10::elementSize(type) == 2;
  const double eps = epsilon_of(type);
  return checks::is_close(actual, recorded, is_half ? 16 * eps : 1024 * eps, has_cancelled ? 8 * eps : tiny_of(type));
}

at::ScalarType narrowest_type(const Formula& formula, at::ScalarType result) {
  for (const Record* record : formula.bypassed) {
    if (c10::elementSize(record->type) < c10::elementSize(result)) result = record->type;
  }
  return result;
}

Term recorded(const Formula& formula, const Operand& operand) {
  return term_of(*formula.call, operand, [&](const Operand& x) { return formula.is_input(x); }, formula.depth);
}

std::optional<Term> is_as_recorded(const Formula& formula, const Operand& operand, const Term& actual,
                                   at::ScalarType narrowest, c10::function_ref<Term(const Term&)> computed) {
  Comparison same;
  const Term as_written = recorded(formula, operand), again = stable_form(as_written, same);
  const auto is_lost = [](const Term& x) { return x.is(heads::tensor) && !x->is_held; };
  if (again.has(is_lost)) return {};
  const auto agrees_with = [&](const Term& term) {
    return agrees(actual, computed(term), narrowest, formula.rewrite.identity->symptom == Symptom::kOperandSmall);
  };
  // With no patch, the operand itself may not have been rescued.
  const bool may_be_as_written = formula.call->is_direct && &*again != &*as_written && !as_written.has(is_lost);
  return may_be_as_written ? heads::where(agrees_with(again), 1, agrees_with(as_written)) : agrees_with(again);
}

}  // namespace gradops::ops::stabilize
