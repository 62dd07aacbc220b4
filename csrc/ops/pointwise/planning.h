// From the tensors of an elementwise call to its plan.
#pragma once

#include "ops/core/kernel_op.h"
#include "ops/graph/rule.h"

namespace gradops::ops::pointwise {

using kernels::pointwise::PointwisePlan;

// Describes all but the kernel and its parameters. The inputs broadcast to `sizes`, and the outputs have their
// dimensions in the order of `strides`. Those in `summed_outputs` are summed over `summed_dims`, a mask as in a Sum.
void describe_tensors(PointwisePlan& plan, Arguments inputs, const Tensors& outputs, c10::IntArrayRef sizes,
                      c10::IntArrayRef strides, int summed_outputs = 0, uint64_t summed_dims = 0);

// Of a plan whose tensors are described. By the types alone, so that strides never change the bits.
bool suits_half_kernel(const PointwisePlan& plan, const graph::Rule& rule, Arguments inputs);

}  // namespace gradops::ops::pointwise
