// What every op asks of its tensors. `title` starts each error, and `name_of` names an input by its position.
#pragma once

#include <c10/util/FunctionRef.h>

#include "ops/op.h"

namespace gradops::ops {

struct Names {
  c10::function_ref<std::string()> title;
  c10::function_ref<const char*(int)> name_of;
};

// The one device of the inputs that are tensors. As in torch, a 0-d CPU tensor may join those of any device.
c10::Device common_device(Names names, Arguments inputs);

// The shapes of the inputs that are tensors, broadcast. Their last `own_dims` dimensions are left out.
c10::SymDimVector broadcast_shape(Names names, Arguments inputs, int own_dims = 0);

Tensor make_output(c10::SymIntArrayRef sizes, c10::SymIntArrayRef strides, at::ScalarType type, c10::Device device);

// Sizes that depend on data cannot be compared while tracing. They count as not equal, and not less.
inline bool equal(const c10::SymInt& a, const c10::SymInt& b) { return TORCH_GUARD_OR_FALSE(a.sym_eq(b)); }
inline bool less(const c10::SymInt& a, const c10::SymInt& b) { return TORCH_GUARD_OR_FALSE(a.sym_lt(b)); }

}  // namespace gradops::ops
