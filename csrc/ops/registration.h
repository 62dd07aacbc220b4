// Helpers that register boxed functions with the dispatcher.
#pragma once

#include <torch/library.h>

#include "ops/op.h"

namespace gradops::ops {

using BoxedFunction = std::function<void(c10::DispatchKeySet, Stack&)>;

std::string full_name(const std::string& name, const std::string& overload);

// The part of an op's schema that follows its name.
std::string signature(const Op& op);

std::shared_ptr<c10::OperatorHandle> find_handle(const std::string& name, const std::string& overload = "");

void implement(torch::Library& library, const std::string& name, c10::DispatchKey key, BoxedFunction function);

// For each device that has kernels, and for all other devices and layouts, where `function` says why they fail.
void implement_on_devices(torch::Library& library, const std::string& name, const BoxedFunction& function);

// An op that is made of other ops, and that every transform looks inside.
void define_composite(torch::Library& library, const std::string& name, const std::string& signature,
                      const std::function<Stack(Stack)>& function);

}  // namespace gradops::ops
