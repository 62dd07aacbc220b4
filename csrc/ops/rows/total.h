// A loss and its weighted sum as one op. With a second autograd node for the sum, even that of a graph, a
// small cross-entropy is slower than torch's.
#pragma once

#include "ops/autograd/function.h"

namespace gradops::ops::rows {

// The kernel adds the losses one by one, so with more of them torch's sum would be worth its node.
constexpr int64_t kMostSamples = 4096;

// Defines the private op `_total<name of the loss>`, which takes a factor as one more operand.
void define_total(torch::Library& library, const KernelOp& loss);

// For plain CPU tensors. `factor` is contiguous, has one number or one for each loss, and gets no gradient.
Tensor total_of(KernelCall losses, const Tensor& factor);

}  // namespace gradops::ops::rows
