// Helpers that register boxed functions with the dispatcher.
#pragma once

#include <torch/library.h>

#include "ops/core/op.h"

namespace gradops::ops::inline core {

// Replaces an op's arguments on the stack with its outputs.
using StackFunction = std::function<void(c10::DispatchKeySet, Stack&)>;

torch::CppFunction boxed(c10::DispatchKey key, StackFunction function);

c10::OperatorHandle declare(torch::Library& library, const std::string& schema, std::vector<at::Tag> tags = {});

// For each device that has kernels, and for all other devices and layouts, where `function` says why they fail.
void implement_on_devices(torch::Library& library, const std::string& name, const StackFunction& function);

// If the op has a policy. The op must outlive the library.
void implement_autocast(torch::Library& library, const Op& op);

// An op that is made of other ops, and that every transform looks inside.
c10::OperatorHandle define_composite(torch::Library& library, const std::string& schema,
                                     const std::function<Stack(Stack arguments)>& function);

}  // namespace gradops::ops::inline core
