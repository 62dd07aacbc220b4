#pragma once

#include "ops/core/op.h"

namespace gradops::ops::rows {

// Whether a cross-entropy with labels and no smoothing reads these logits once in each pass. Shorter rows stay in
// registers or in the L1 cache anyway, and smaller calls would not repay a second node.
inline bool has_long_rows(const Tensor& logits) {
  return TORCH_STATICALLY_KNOWN_TRUE(logits.sym_size(logits.dim() > 1).sym_ge(2048)) &&
         !TORCH_STATICALLY_KNOWN_TRUE(logits.sym_numel().sym_lt(1 << 16));
}

}  // namespace gradops::ops::rows
