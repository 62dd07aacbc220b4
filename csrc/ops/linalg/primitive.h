// The private matrix ops. Every tensor is a batch of matrices in float32 or float64, so a number is 1 x 1 and a vector
// a column. They end in a string: the public op's name for errors, which is empty if `info` is not to be checked.
#pragma once

#include <functional>

#include "linalg/batch_plan.h"
#include "ops/op.h"

namespace gradops::ops::matrices {

using linalg::Algorithm;
using Tensors = c10::SmallVector<Tensor, 4>;

// Only the first output of a primitive is differentiable.
struct Derivatives {
  int differentiable_inputs;        // the leading ones
  int saved_inputs, saved_outputs;  // bit masks of what `backward` reads
  Tensors (*backward)(const Tensor& grad, const Tensors& inputs, const Tensors& outputs);
  Tensor (*tangent)(const Tensors& tangents, const Tensors& inputs, const Tensors& outputs);  // some are undefined
};

struct Primitive {
  Algorithm algorithm;
  const char* name;
  // A shape is two letters or digits: n is the rows of the first input, and k the columns of the last.
  struct Input {
    const char *name, *shape;
  };
  std::vector<Input> inputs;
  std::vector<const char*> outputs;
  // With ATen, for sizes over kLargestSize. Null if the kernel takes any size, or is used for small ones only.
  Tensors (*large)(const Tensors& inputs);
  const Derivatives* derivatives;  // null for the fused backward kernels, which only run where none is needed
  const char* failure;             // if the last output is `info`: what it reports, before the number
  std::shared_ptr<c10::OperatorHandle> handle;
};

Tensors call(Algorithm algorithm, const Tensors& inputs, const std::string& title = "");

// The dispatcher's kernels.
void compute(const Primitive&, Stack&);
void differentiate(const Primitive&, c10::DispatchKeySet, Stack&);

// Takes the first `count` values as tensors.
Tensors tensors_of(Arguments values, size_t count);

}  // namespace gradops::ops::matrices
