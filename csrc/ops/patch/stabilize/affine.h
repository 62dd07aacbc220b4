#pragma once

#include "ops/patch/stabilize/site.h"

namespace gradops::ops::stabilize {

// The form of factor x + addend, if it has one.
std::optional<Form> shifted(const Form& form, double factor, double addend);
// The same tensor with no offset, where it is a difference from 1 that has a kind of its own.
Form settled(const Form& form);

}  // namespace gradops::ops::stabilize
