#include "ops/pointwise/live.h"

#include "ops/autograd/modes.h"
#include "ops/graph/symbol.h"
#include "ops/pointwise/cache.h"

namespace gradops::ops::pointwise {
namespace {

using graph::Symbol, graph::Symbols;

thread_local CacheByWords<GraphOp> graphs_with_witnesses;

Symbol is_live(size_t first, size_t count) {
  Symbol any = Symbol::of_node(first);
  for (size_t k = 1; k < count; ++k) any = Symbol::value("_or", {any, Symbol::of_node(first + k)});
  return any;
}

graph::Graph with_liveness(const graph::Graph& graph, size_t witnesses, bool is_flat_at_zero, bool is_final,
                           at::ScalarType type) {
  std::vector<bool> is_number = graph.is_number;
  is_number.resize(graph.input_count() + witnesses);
  graph::Builder builder(is_number);
  Symbols inputs;
  for (size_t k = 0; k < graph.input_count(); ++k) inputs.push_back(Symbol::of_node(k));
  if (is_flat_at_zero) inputs[1] = select(inputs[1] == 0, math::kInfinity, inputs[1]);
  const Symbol grad = inputs[0];
  const Symbol vanished = witnesses ? select(grad == 0, is_live(inputs.size(), witnesses), 0) : Symbol(0);

  // 0 times the slope is 0 or NaN. A final backward pass needs only one of the two products at each entry.
  const Symbols usual = outputs_on(graph, inputs);
  inputs[0] = select(vanished, 1, is_final ? grad : Symbol(0));
  const Symbols probed = outputs_on(graph, inputs);
  std::vector<graph::Output> outputs = graph.outputs;
  for (size_t k = 0; k < outputs.size(); ++k) {
    const Symbol poison = probed[k] - probed[k];
    graph::Node poisoned{.kind = graph::Node::kCustom};  // every derivative is NaN there too
    Symbols arguments{poison, grad};
    for (size_t input = 1; input < inputs.size(); ++input) arguments.push_back(Symbol::of_node(input));
    arguments.insert(arguments.end(), inputs.size(), poison);
    outputs[k].node = (!witnesses ? usual[k]
                       : is_final ? select(vanished, poison, probed[k])
                                  : usual[k] + Symbol::like(poisoned, arguments))
                          .node();
    outputs[k].type = outputs[k].type.value_or(type);
  }
  return builder.finish(std::move(outputs));
}

}  // namespace

Tensors run_with_liveness(const GraphOp& op, Stack inputs, const Liveness& liveness, const Tensor* reusable_grad) {
  const bool is_final =
      std::ranges::all_of(inputs, [](const IValue& x) { return !x.isTensor() || is_final_backward({x.toTensor()}); });
  const at::ScalarType type = Call(op, inputs).type;
  const size_t count = liveness.witnesses.size();
  const auto live = graphs_with_witnesses.find(
      {op.serial, count, liveness.is_flat_at_zero, is_final, uint64_t(type)},
      [&] { return GraphOp::of(with_liveness(op.graph, count, liveness.is_flat_at_zero, is_final, type)); });
  inputs.insert(inputs.end(), liveness.witnesses.begin(), liveness.witnesses.end());
  return (*live)(std::move(inputs), reusable_grad);
}

Tensor where_live(const Tensors& witnesses, double number, const Tensor& like, at::ScalarType type) {
  const at::ScalarType real = c10::toRealValueType(type);
  const auto op = graphs_with_witnesses.find({witnesses.size(), std::bit_cast<uint64_t>(number), uint64_t(real)}, [&] {
    graph::Builder builder(std::vector<bool>(witnesses.size()));
    return GraphOp::of(builder.finish({{select(is_live(0, witnesses.size()), number, 0).node(), real}}));
  });
  return (*op)(Stack(witnesses.begin(), witnesses.end()))[0].to(type).expand_symint(like.sym_sizes());
}

}  // namespace gradops::ops::pointwise
