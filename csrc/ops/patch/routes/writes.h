// Kernels that see a write before it happens, also one that counts no version.
#pragma once

#include "ops/core/op.h"

namespace gradops::ops::patch {

using WriteListener = void (*)(const Tensor&);

// A collective writes to its tensors, and its schema does not say so.
void listen_to_collectives();

// From now on the listener sees each tensor that an op is about to write, or that numpy() is about to give away. That
// slows those ops by their boxing, so it waits until it is needed.
void listen_to_writes(WriteListener listener);
void announce_write(const Tensor& x);

}  // namespace gradops::ops::patch
