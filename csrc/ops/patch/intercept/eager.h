// The kernels that eager calls of ATen's ops pass.
#pragma once

#include <torch/library.h>

#include "ops/patch/intercept/offer.h"

namespace gradops::ops::patch {

// For an autograd key, or for BackendSelect, which serves inference mode.
torch::CppFunction eager_kernel(c10::DispatchKey key, const Route& route);

// Appends them as the op's schema declares them.
void push_outputs(const Route& route, Tensors outputs, Stack& stack);

}  // namespace gradops::ops::patch
