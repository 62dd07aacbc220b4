// Gives a fused kernel of torch's the derivatives that it lacks, or gets wrong. A plain backward pass still runs
// torch's kernel. Any other derivative comes from a formula whose ops are differentiable to any order.
#pragma once

#include <torch/csrc/autograd/function.h>

#include "ops/patch/routes/route.h"

namespace gradops::ops::patch {

using torch::autograd::variable_list;

// Its functions get all the tensors that they need as inputs, of which some may be undefined.
struct Unfused {
  const char* node_name;
  std::function<Tensors(const variable_list& inputs)> outputs;
  // If null, `outputs` runs again and is differentiated. A gradient may still have to be summed and cast.
  std::function<Tensors(const variable_list& inputs, const variable_list& grads, const BitMask& wanted)> gradients;
  size_t count = 1;  // of the outputs. They are the leading ones of torch's op
};

// `stock` runs torch's op on such inputs. Returns declined() where that op is all that the call needs.
Tensors with_all_derivatives(const Request& request, variable_list inputs,
                             c10::function_ref<Tensors(const variable_list&)> stock, Unfused formula);

// Runs torch's op, with these tensors in the places of its arguments of those names. An integer output becomes a
// tensor.
Tensors call_with(const Request& request, std::initializer_list<std::pair<const char*, Tensor>> tensors);

// The argument of that name, or an undefined tensor.
inline Tensor tensor_named(const Request& request, const char* name) {
  return request.find(name).toOptional<Tensor>().value_or(Tensor());
}

// Whether a vmap has batched any of these, at whatever level of torch.func.
bool is_any_batched(const variable_list& inputs);

// A compiler decomposes torch's op itself, and takes no second derivative.
inline bool is_compiled(const Request& r) { return r.tensor(0).key_set().has(c10::DispatchKey::Python) || r.is_traced; }

}  // namespace gradops::ops::patch
