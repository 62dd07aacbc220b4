#pragma once

#include "ops/composites.h"

namespace gradops::ops::matrices {

// The public ops of gradops.linalg, and their backward ops.
std::vector<Composite> public_functions();

}  // namespace gradops::ops::matrices
