// A write that nothing has noticed shows as an operand that its record does not give. These terms look for one.
#pragma once

#include "ops/patch/stabilize/formula.h"

namespace gradops::ops::stabilize {

// A mask of the entries at which a tensor of that type still has the value that was computed again.
Term agrees(const Term& actual, const Term& recorded, at::ScalarType type, bool has_cancelled);

// An intermediate overflows and rounds in its own type.
at::ScalarType narrowest_type(const Formula& formula, at::ScalarType result);

// An operand of the formula's last call, as its record gives it.
Term recorded(const Formula& formula, const Operand& operand);

// 1 where `actual` is what the operand's record gives. None if that needs a tensor which is gone. `computed` may put a
// tensor in the place of a term.
std::optional<Term> is_as_recorded(const Formula& formula, const Operand& operand, const Term& actual,
                                   at::ScalarType narrowest, c10::function_ref<Term(const Term&)> computed);

}  // namespace gradops::ops::stabilize
