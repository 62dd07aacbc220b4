#pragma once

#include "ops/pointwise/formula.h"

namespace gradops::ops::pointwise {

// The formula as a back end runs it. None if it exceeds a program's limits.
std::optional<kernels::pointwise::Program> assign_slots(const Formula& formula);

}  // namespace gradops::ops::pointwise
