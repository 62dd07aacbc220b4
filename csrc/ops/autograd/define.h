#pragma once

#include "ops/core/kernel_op.h"
#include "ops/core/registration.h"

namespace gradops::ops::inline autograd {

// Registers an op's schema, and the generic kernels for the devices, autograd, batching and autocast.
void define_kernels(torch::Library& library, KernelOp& op, std::vector<at::Tag> tags = {});

}  // namespace gradops::ops::inline autograd
