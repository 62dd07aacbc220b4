// Rescues a formula whose derivatives need no change. It overwrites the wrong entries in one kernel, and adds no node.
#pragma once

#include "ops/patch/stabilize/formula.h"

namespace gradops::ops::stabilize {

// Whether the derivatives of the formula as written are right, or are not wanted.
bool needs_only_value(const Suspicion& suspicion, const Tensor& written);

// No one has seen `written` yet. Returns false if the formula needs a full rescue instead.
bool mend(const RecordPointer& call, const Suspicion& suspicion, Arguments arguments, const Tensor& written);

}  // namespace gradops::ops::stabilize
