#pragma once

#include "ops/core/kernel_op.h"
#include "ops/core/registration.h"

namespace gradops::ops::inline autograd {

// Registers an op's schema, and the generic kernels for the devices, autograd, batching and autocast.
void define_kernels(torch::Library& library, KernelOp& op, std::vector<at::Tag> tags = {});

// The autograd kernel.
void differentiate(const KernelOp& op, c10::DispatchKeySet keys, Stack& stack);

// Registers those for the devices, autograd and batching. `bind` gives each its descriptor.
using GenericKernel = void (*)(const KernelOp&, c10::DispatchKeySet, Stack&);
void implement_generic_kernels(torch::Library& library, const std::string& name,
                               c10::function_ref<StackFunction(GenericKernel)> bind);

}  // namespace gradops::ops::inline autograd
