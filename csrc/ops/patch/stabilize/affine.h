#pragma once

#include "ops/patch/stabilize/site.h"

namespace gradops::ops::stabilize {

// The form of factor x + addend, if it has one.
std::optional<Form> shifted(const Form& form, double factor, double addend);
// Rewrites a multiple of 1 - f(x) or 1 + erf(x) as the kind for that function, with no offset. Other forms stay.
Form settled(const Form& form);

}  // namespace gradops::ops::stabilize
