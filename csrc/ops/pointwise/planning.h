// From the tensors of an elementwise call to its plan.
#pragma once

#include "ops/core/kernel_op.h"

namespace gradops::ops::pointwise {

using kernels::pointwise::PointwisePlan;

// Describes all but the kernel and its parameters. The inputs broadcast to `sizes`, and an output of these sizes has
// these strides. One of `summed_outputs` broadcasts to them, and has its dimensions in the same order.
void describe_tensors(PointwisePlan& plan, Arguments inputs, const Tensors& outputs, c10::IntArrayRef sizes,
                      c10::IntArrayRef strides, int summed_outputs = 0);

}  // namespace gradops::ops::pointwise
