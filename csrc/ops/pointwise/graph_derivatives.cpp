#include "ops/pointwise/graph_derivatives.h"

#include "ops/graph/differentiate.h"
#include "ops/pointwise/cache.h"
#include "ops/pointwise/live.h"

namespace gradops::ops::pointwise {
namespace {

using graph::Sum;

struct DerivedOp {
  explicit DerivedOp(graph::Derived derived)
      : op(derived.graph.outputs.empty() ? nullptr : GraphOp::of(std::move(derived.graph))),
        sources(std::move(derived.sources)),
        inputs(std::move(derived.inputs)),
        only_copies(op && op->outputs.size() == 1 && op->graph.outputs[0].node == 0 &&
                    !op->graph.outputs[0].sum.summed) {}
  size_t weight() const { return op ? op->weight() : sizeof *this; }

  GraphOp::Pointer op;  // null if there is nothing to compute
  std::vector<int> sources, inputs;
  bool only_copies;  // the first direction
};

thread_local CacheByWords<DerivedOp> derived_ops;

// The gradients or tangents that are not zero.
struct Directions {
  Directions(const Tensors& all, const GraphOp& op, Arguments inputs) {
    for (size_t k = 0; k < all.size(); ++k) {
      if (all[k].defined()) given.push_back(k), tensors.push_back(all[k]);
    }
    const auto is_alike = [&](const Tensor& x) { return x.dtype() == tensors[0].dtype(); };
    if (!op.needs_double && std::ranges::all_of(tensors, is_alike) &&
        std::ranges::all_of(inputs, [&](const IValue& x) { return !x.isTensor() || is_alike(x.toTensor()); }))
      return;
    const Call call(op, inputs);
    type = op.opmath_type(call) == at::kDouble ? at::kDouble : call.type;
  }

  Words key(const GraphOp& op, bool is_reverse) const {
    Words words{op.serial, is_reverse, type ? 1 + uint64_t(*type) : 0, given.size()};
    words.append(given.begin(), given.end());
    return words;
  }

  // Makes the call take the whole shape and the device of the one that is differentiated.
  Tensors run(const DerivedOp& derived, Arguments inputs, c10::SymIntArrayRef sizes, const Tensor* reusable_grad,
              const Liveness* liveness = nullptr) const {
    Stack arguments;
    arguments.reserve(derived.sources.size());
    for (const size_t source : derived.sources)
      arguments.push_back(source < tensors.size() ? IValue(tensors[source]) : inputs[source - tensors.size()]);
    const auto is_whole = [&](const IValue& x) {
      return x.isTensor() && std::ranges::equal(x.toTensor().sym_sizes(), sizes, equal);
    };
    if (std::ranges::none_of(arguments, is_whole)) {
      const auto has_dims = [](const IValue& x) { return x.isTensor() && x.toTensor().dim() > 0; };
      const Tensor& largest = std::ranges::find_if(inputs, has_dims)->toTensor();
      const Tensor first = type && tensors[0].dim() == 0 ? tensors[0].to(*type) : tensors[0];
      arguments[0] = on_device(first, largest.device()).expand_symint(sizes);
    }
    if (liveness) return run_with_liveness(*derived.op, std::move(arguments), *liveness, reusable_grad);
    return (*derived.op)(std::move(arguments), reusable_grad);
  }

  c10::SmallVector<int, 4> given;
  Tensors tensors;
  // Of the results, in a call of mixed types. The inputs that the derived graph keeps might promote to a narrower one.
  std::optional<at::ScalarType> type;
};

Sum sum_to(c10::SymIntArrayRef shape, c10::SymIntArrayRef sizes) {
  Sum sum;
  bool shrinks = false;
  for (size_t d = 0; d < sizes.size() && sizes.size() <= 64; ++d) {  // with more, autograd sums
    const bool is_dropped = d >= shape.size();
    const bool is_spread = (is_dropped || equal(shape.rbegin()[d], 1)) && !equal(sizes.rbegin()[d], 1);
    sum.summed |= uint64_t{is_dropped || is_spread} << d, sum.dropped |= uint64_t{is_dropped} << d;
    shrinks |= is_spread;
  }
  return shrinks ? sum : Sum{};
}

// The gradient of a sum, with the dimensions back that it dropped. Leading ones broadcast without that.
Tensor with_dropped_dims(Tensor grad, uint64_t dropped) {
  for (int64_t d = 0; d < 64 && d < grad.dim(); ++d) {
    if (dropped >> d & 1) grad = grad.unsqueeze(-1 - d);
  }
  return grad;
}

Tensors gradients_of_graph(const Tensors& grads, const Context& c) {
  const auto& op = static_cast<const GraphOp&>(c.op);
  const BitMask& unread = op.derivative.unread;
  if (unread.end() == 0) return graph_gradients(op, c.arguments, grads, c.wanted, c.reusable_grad, {}, c.liveness);
  auto inputs = c.arguments;
  for (size_t k = 0; k < unread.end(); ++k) {
    if (unread[k]) inputs[k] = grads[0];  // for its shape and type
  }
  return graph_gradients(op, inputs, grads, c.wanted, c.reusable_grad, {}, c.liveness);
}

Tensors tangents_of_graph(const Tensors& tangents, const Context& c) {
  return graph_tangents(static_cast<const GraphOp&>(c.op), c.arguments, tangents);
}

}  // namespace

Derivative derivative_of_graph(const graph::Graph& graph) {
  Derivative derivative{.backward = gradients_of_graph,
                        .tangents = tangents_of_graph,
                        .outputs = graph.outputs.size(),
                        .reads_all = graph.input_count()};
  if (graph.outputs.size() > 1 || graph.outputs[0].sum.summed) return derivative;
  const std::vector<bool> is_needed = graph::nodes_of_derivatives(graph);
  for (size_t k = 0; k < graph.input_count(); ++k) {
    if (!is_needed[k] && !graph.is_number[k]) derivative.unread.set(k);
  }
  return derivative;
}

Tensors graph_gradients(const GraphOp& op, Arguments inputs, const Tensors& grads, const BitMask& mask,
                        const Tensor* reusable_grad, decltype(Context::shape_of) shape_of, const Liveness* liveness) {
  Directions directions(grads, op, inputs);
  const graph::Output& first = op.graph.outputs[directions.given[0]];
  const c10::SymDimVector sizes =
      first.sum.summed ? op.broadcast(Call(op, inputs)) : c10::SymDimVector(directions.tensors[0].sym_sizes());
  Words key = directions.key(op, /*is_reverse=*/true);
  for (size_t k = 0; k < directions.given.size(); ++k) {
    if (const uint64_t dropped = op.graph.outputs[directions.given[k]].sum.dropped)
      directions.tensors[k] = with_dropped_dims(directions.tensors[k], dropped);
  }
  std::optional<Liveness> of_sum;
  if (liveness && first.sum.dropped) {
    liveness = &of_sum.emplace(*liveness);
    for (Tensor& witness : of_sum->witnesses) witness = with_dropped_dims(witness, first.sum.dropped);
  }
  c10::SmallVector<graph::Wanted, 4> wanted;
  for (size_t k = 0; k < mask.end(); ++k) {
    if (!mask[k]) continue;
    wanted.push_back({int(k), sum_to(shape_of ? shape_of(k) : inputs[k].toTensor().sym_sizes(), sizes)});
    key.append({k, wanted.back().sum.summed, wanted.back().sum.dropped});
  }
  const auto derived = derived_ops.find(key, [&] {
    return std::make_shared<DerivedOp>(graph::reverse_mode(op.graph, directions.given, wanted, directions.type));
  });
  Tensors results(inputs.size());
  if (!derived->op) return results;
  if (derived->only_copies && !liveness && !directions.type && !first.sum.summed)
    return results[derived->inputs[0]] = directions.tensors[0], results;
  Tensors computed = directions.run(*derived, inputs, sizes, reusable_grad, liveness);
  for (size_t k = 0; k < computed.size(); ++k) results[derived->inputs[k]] = std::move(computed[k]);
  return results;
}

Tensors graph_tangents(const GraphOp& op, Arguments inputs, const Tensors& tangents) {
  const Directions directions(tangents, op, inputs);
  const auto derived = derived_ops.find(directions.key(op, /*is_reverse=*/false), [&] {
    return std::make_shared<DerivedOp>(graph::forward_mode(op.graph, directions.given, directions.type));
  });
  Tensors results(op.outputs.size());
  if (!derived->op) return results;
  Tensors computed = directions.run(*derived, inputs, op.broadcast(Call(op, inputs)), nullptr);
  for (size_t k = 0, next = 0; k < results.size(); ++k) {
    if (op.outputs[k].has_gradient()) results[k] = std::move(computed[next++]);
  }
  return results;
}

}  // namespace gradops::ops::pointwise
