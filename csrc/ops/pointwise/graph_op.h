// `_graph(Tensor[] inputs, float[] numbers, str graph) -> Tensor[]`, the one op that runs any graph.
//
// Each graph has a descriptor of its own, whose operands are the graph's inputs, in their order.
#pragma once

#include <torch/library.h>

#include <atomic>

#include "ops/graph/graph.h"
#include "ops/pointwise/elementwise_op.h"

namespace gradops::ops::pointwise {

class GraphOp final : public ElementwiseOp {
 public:
  using Pointer = std::shared_ptr<const GraphOp>;

  // Equal texts give one object, as long as this thread remembers it.
  static Pointer of_text(std::string_view text);
  static Pointer of(graph::Graph graph);
  GraphOp(graph::Graph graph, std::string text);

  Layouts lay_out(const Call& call) const override;
  void run(const Call& call, Tensors& results) const override;
  void dispatch(Stack& stack, std::optional<c10::DispatchKeySet> below) const override;
  std::string identity() const override { return text.toStringRef(); }
  size_t reusable_output() const override;

  // Skips the dispatcher where it can, since packing the lists costs as much as a small kernel.
  // An output may be written over `reusable_grad`.
  Tensors operator()(Stack inputs, const Tensor* reusable_grad = nullptr) const;
  // The type that the kernels compute in.
  at::ScalarType opmath_type(const Call& call) const;
  size_t weight() const { return 4096 + graph.nodes.size() * 2 * sizeof(graph::Node); }

  const graph::Graph graph;
  const IValue text;
  const uint64_t serial;                 // no other graph ever has it
  const bool needs_double;               // whatever the inputs
  mutable std::atomic<int> traits = -1;  // ops/singular keeps here what it has found out about the graph
};

void define_graph_op(torch::Library& library);

}  // namespace gradops::ops::pointwise
