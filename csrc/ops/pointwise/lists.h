// For the ops that take a graph. Their schemas have a list of tensors, a list of numbers, and then constants that
// determine the descriptor. The generic code gets the lists' items as that descriptor's operands.
#pragma once

#include <torch/library.h>

#include "ops/core/kernel_op.h"
#include "ops/graph/graph.h"

namespace gradops::ops::pointwise {

// Has an operand for each input of the graph, and an output for each of its outputs.
Op with_slots_of(const graph::Graph& graph, Op op);

// The operands in their order, from the two lists.
Stack operands_among(const Op& op, Arguments lists);

// Does the work of KernelOp::dispatch.
void dispatch_lists(const KernelOp& op, Stack& stack, std::optional<c10::DispatchKeySet> below, Arguments constants);

// `constants` is that part of the schema.
using FindOp = std::shared_ptr<const KernelOp> (*)(Arguments constants);
c10::OperatorHandle define_on_lists(torch::Library& library, const char* name, const char* constants, FindOp find);

}  // namespace gradops::ops::pointwise
