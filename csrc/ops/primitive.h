// The private ops that are not pointwise: those on matrices, and the reductions. Each takes tensors that broadcast from
// the right, and then one option. Public ops are composites of these.
#pragma once

#include <ATen/Context.h>

#include <functional>

#include "ops/op.h"

namespace torch {
class Library;
}

namespace gradops::ops {

using Tensors = c10::SmallVector<Tensor, 4>;

// While it lives, ATen's matrix products keep all digits of their type, whatever the model has asked for.
struct FullPrecision {
  c10::impl::ExcludeDispatchKeyGuard no_autocast{c10::autocast_dispatch_keyset};
  at::NoTF32Guard no_tf32;
};

// Only the first output of a primitive is differentiable.
struct Derivatives {
  int differentiable_inputs;        // the leading ones
  int saved_inputs, saved_outputs;  // bit masks of what `backward` reads
  Tensors (*backward)(const Tensor& grad, const Tensors& inputs, const Tensors& outputs, const IValue& option);
  // Some tangents may be undefined.
  Tensor (*tangent)(const Tensors& tangents, const Tensors& inputs, const Tensors& outputs, const IValue& option);
};

struct Primitive {
  std::string name;
  std::vector<const char*> inputs;
  const char* option;  // as a schema declares it
  size_t output_count;
  const Derivatives* derivatives;  // null for the fused backward kernels, which only run where none is needed
  bool may_wait;                   // for a GPU, so that a compiler must leave it out of its CUDA graphs
  std::shared_ptr<c10::OperatorHandle> handle;

  Tensors call(const Tensors& inputs, IValue option) const;
};

// Registers the schema, `compute` for each device, and the generic autograd and batching kernels.
const Primitive& define_primitive(torch::Library& library, Primitive primitive, std::function<void(Stack&)> compute);

// Takes the first `count` values as tensors.
Tensors tensors_of(Arguments values, size_t count);

// Whether nothing will differentiate a backward pass on these tensors, so that one fused kernel may do it.
bool can_fuse(std::initializer_list<Tensor> tensors);

// `factor` times x, and 0 wherever `factor` is: the pointwise kernel of the zero rule.
Tensor times(const Tensor& factor, const Tensor& x);

}  // namespace gradops::ops
