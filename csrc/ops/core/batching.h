// The batching rules. They are the same for every op, since all broadcast from the right.
#pragma once

#include "ops/core/kernel_op.h"

namespace gradops::ops::inline core {

// For torch.func.vmap.
void batch(const KernelOp& op, Stack& stack);

// For `is_grads_batched`, which uses torch's older vmap.
void batch_in_older_vmap(const KernelOp& op, Stack& stack);

}  // namespace gradops::ops::inline core
