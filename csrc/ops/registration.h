// Helpers that register boxed functions with the dispatcher.
#pragma once

#include <torch/library.h>

#include "ops/op.h"

namespace gradops::ops {

using BoxedFunction = std::function<void(c10::DispatchKeySet, Stack&)>;

void implement(torch::Library& library, const std::string& name, c10::DispatchKey key, BoxedFunction function);

// For each device that has kernels, and for all other devices and layouts, where `function` says why they fail.
void implement_on_devices(torch::Library& library, const std::string& name, const BoxedFunction& function);

// An op that is made of other ops, and that every transform looks inside.
void define_composite(torch::Library& library, const std::string& name, const std::string& signature,
                      const std::function<Stack(Stack)>& function);

}  // namespace gradops::ops
