// Replaces the result of a formula's last call, at the entries where it has gone wrong.
#pragma once

#include "ops/patch/stabilize/formula.h"

namespace gradops::ops::stabilize {

// Whether some entry shows the symptom. None if the numbers cannot be seen.
std::optional<bool> shows_symptom(const Suspicion& suspicion, Arguments arguments, const Tensor& written);

// The result with the rescued entries, or undefined if it is to stay as written.
Tensor rescue(const Formula& formula, Arguments arguments, const Tensor& written);

}  // namespace gradops::ops::stabilize
