// Backward passes that go round the dispatcher.
#pragma once

#include "ops/core/kernel_op.h"

namespace gradops::ops::pointwise {

// Whether a kernel can take these as they are: nothing wraps them, or will differentiate the result.
bool can_run_directly(Arguments arguments);

bool fits(const Tensor& reusable_grad, const Layout& layout, const Call& call);

// Calls an elementwise op. If `reusable_grad` is given and fits, the output of that number is written over it. Its
// memory is in the cache, while a fresh block would first have to be fetched, or even mapped by the system.
Tensors call_reusing(const KernelOp& op, Stack arguments, const Tensor* reusable_grad, size_t output = 0);

}  // namespace gradops::ops::pointwise
