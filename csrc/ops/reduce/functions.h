#pragma once

#include "ops/composites.h"

namespace gradops::ops::reductions {

// The public reductions, and their backward ops.
std::vector<Composite> public_functions();

}  // namespace gradops::ops::reductions
