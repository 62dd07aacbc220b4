// Which tensors the patch gives to gradops.
#pragma once

#include "ops/core/op.h"

namespace gradops::ops::patch {

// torch passes a Python number as a 0-d tensor with this mark.
inline bool is_wrapped_number(const IValue& x) {
  return x.isTensor() && x.toTensor().unsafeGetTensorImpl()->is_wrapped_number();
}

enum class Coverage { kNone, kSpecial, kOrdinary };

// Dense tensors, of which one is a float: integers alone have no gradient, and torch keeps their type. They are
// special if a subclass, a transform or a mode has to see each op on them.
Coverage coverage_of(Arguments arguments, bool may_be_sharded, bool may_be_complex = false);

}  // namespace gradops::ops::patch
