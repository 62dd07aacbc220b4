// The private matrix ops. Every tensor is a batch of matrices in float32 or float64, so a number is 1 x 1 and a vector
// a column. They end in a string: the public op's name for errors, which is empty if `info` is not to be checked.
#pragma once

#include "linalg/batch_plan.h"
#include "ops/primitive.h"

namespace gradops::ops::matrices {

using linalg::Algorithm;

// One algorithm as an op.
struct Routine {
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
  const Primitive* primitive;
  // If `primitive` may wait for a GPU: its twin `<name>_ex`, for the calls that will not.
  const Primitive* without_waiting;
};

inline bool is_small(const Tensor& matrices) { return matrices.sym_size(-1) <= linalg::kLargestSize; }

Tensors call(Algorithm algorithm, const Tensors& inputs, const std::string& title = "");

void compute(const Routine&, Stack&);

}  // namespace gradops::ops::matrices
