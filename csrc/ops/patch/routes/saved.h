// For an op that saves an input which torch's would not have saved, so that the program may go on to overwrite it.
#pragma once

#include <torch/csrc/autograd/edge.h>

#include "ops/core/op.h"

namespace gradops::ops::patch {

// A tensor with the memory and the version counter of x, and this history.
Tensor alias_of(const Tensor& x, const torch::autograd::Edge& edge);
// Likewise, but with memory of its own.
Tensor copy_of(const Tensor& x, const torch::autograd::Edge& edge);

// An alias, which gets a copy of its memory if this thread is seen to begin a write to that.
Tensor copy_on_write(const Tensor& x, const torch::autograd::Edge& edge);
bool has_copies_on_write();
void copy_before_write(const Tensor& x);

}  // namespace gradops::ops::patch
