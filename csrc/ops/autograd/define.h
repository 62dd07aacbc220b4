#pragma once

#include "ops/core/kernel_op.h"
#include "ops/core/registration.h"

namespace gradops::ops::inline autograd {

// Registers an op's schema, and the generic kernels for the devices, autograd, batching and autocast.
void define_kernels(torch::Library& library, KernelOp& op, std::vector<at::Tag> tags = {});

class OpNode;

// What the layers above add to the autograd kernel. They set these as the library loads.
struct Hooks {
  // Sees each node once it has saved, with the call's arguments and its first output. It may give the node a filter.
  void (*watch)(OpNode&, Arguments, const Tensor&);
  // Sees each call that is differentiated, in either mode.
  void (*follow)(const KernelOp&, Arguments, const Tensor&);
  // Sees each call that the forward pass of a custom Function makes, and does not record.
  void (*see_in_function)(const KernelOp&, Arguments, const Tensor&);
  // Stands in for the derivative's own.
  Tensors (*tangents)(const KernelOp&, const Tensors&, Context&);
};
inline Hooks hooks;

// The autograd kernel.
void differentiate(const KernelOp& op, c10::DispatchKeySet keys, Stack& stack);

// Registers those for the devices, autograd and batching. `bind` gives each its descriptor.
using GenericKernel = void (*)(const KernelOp&, c10::DispatchKeySet, Stack&);
void implement_generic_kernels(torch::Library& library, const std::string& name,
                               c10::function_ref<StackFunction(GenericKernel)> bind);

}  // namespace gradops::ops::inline autograd
