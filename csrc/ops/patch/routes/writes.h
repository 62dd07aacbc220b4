// Kernels that see a write before it happens, also one that counts no version.
#pragma once

#include "ops/core/op.h"

namespace gradops::ops::patch {

// Whether an op may write to that argument. batch_norm does not declare its writes.
bool is_written(const c10::Argument& x);

// A collective writes to its tensors, and its schema does not say so.
void listen_to_collectives();

// From now on copy_before_write sees each tensor that an op is about to write, or that numpy() is about to give away.
// That slows those ops by their boxing, so it waits until it is needed.
void listen_to_writes();

}  // namespace gradops::ops::patch
