// Runs the schedule of a graph on tensors.
#pragma once

#include "ops/pointwise/graph_op.h"

namespace gradops::ops::pointwise {

void run_launches(const GraphOp& op, const Call& call, Tensors& results);

}  // namespace gradops::ops::pointwise
