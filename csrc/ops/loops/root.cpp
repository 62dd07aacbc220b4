#include "ops/loops/root.h"

#include <ATen/ops/zeros_like.h>

#include "ops/graph/differentiate.h"
#include "ops/loops/jumps.h"
#include "ops/loops/running.h"
#include "ops/pointwise/cache.h"
#include "ops/pointwise/graph_derivatives.h"
#include "ops/pointwise/lists.h"
#include "ops/singular/hazards.h"

namespace gradops::ops::loops {
namespace searching {

using graph::Symbol, graph::Symbols;

constexpr size_t kBounds = 2;
std::optional<c10::OperatorHandle> handle;

Tensors gradients(const Tensors& grads, const Context& c);
Tensors tangents(const Tensors& given, const Context& c);

Op descriptor_of(const Graph& graph) {
  const auto reads_high = [](const graph::Node& x) { return std::ranges::count(x.arguments, 1); };
  TORCH_CHECK_VALUE(graph.input_count() >= kBounds && !graph.is_number[0] && !graph.is_number[1] &&
                        graph.outputs.size() == 1 && at::isFloatingType(graph.outputs[0].type.value_or(at::kBool)) &&
                        std::ranges::none_of(graph.nodes, reads_high),
                    "gradops.find_root: the graph must take two bounds, and give one float");
  Op op = pointwise::with_slots_of(graph, {.name = "_root", .title = "gradops.find_root", .handle = handle});
  for (size_t k = 0; k < op.operands.size(); ++k)
    op.operands[k].name = k == 0 ? "low" : k == 1 ? "high" : "a tensor that f reads";
  return op;
}

class RootOp final : public LoopOp {
 public:
  explicit RootOp(const GraphOp::Pointer& f)
      : LoopOp(descriptor_of(f->graph),
               {.backward = gradients, .tangents = tangents, .reads_all = f->operands.size(), .reads_last_outputs = 1},
               f, 1, {f->text}) {}

  c10::SymDimVector broadcast_shape(size_t operand, Arguments arguments) const override {
    return step->broadcast_shape(operand, arguments);
  }
  Layouts lay_out(const Call& call) const override { return {Layout::elementwise(broadcast(call), call.operands())}; }

  void run(const Call& call, Tensors& results) const override {
    Loop loop{.op = *this,
              .call = call,
              .finds_root = true,
              .lanes = c10::DimVector(results[0].sizes()),
              .lasts = {{{results[0]}, 0}}};
    for (const IValue& x : call.operands()) loop.inputs.push_back({x});
    loops::run(loop);
  }
};

std::shared_ptr<const KernelOp> find(Arguments constants) {
  thread_local pointwise::Cache<std::string, RootOp> roots;
  return roots.find(constants[0].toStringRef(),
                    [&] { return std::make_shared<RootOp>(GraphOp::of_text(constants[0].toStringView())); });
}

// It takes the root in the place of x, and returns it. Its derivative in any other input a is -(df/da) / (df/dx), which
// holds along the roots. So the derivatives of that, with the root's own, are the higher ones.
Graph as_implicit_function(const Graph& f, std::vector<bool> is_differentiated) {
  graph::Builder builder(f.is_number);
  Symbols inputs, arguments{Symbol::of_node(0)}, partials;
  for (size_t k = 0; k < f.input_count(); ++k) inputs.push_back(Symbol::of_node(k));
  is_differentiated[0] = true;
  const Graph loud =
      builder.finish({{singular::loud_where_singular(equation_of_root(f, inputs), is_differentiated).node()}});
  std::vector<graph::Wanted> wanted;
  for (size_t k = 0; k < inputs.size(); ++k) {
    if (is_differentiated[k]) wanted.push_back({int(k)});
  }
  const graph::Derived derived = graph::reverse_mode(loud, {0}, wanted, std::nullopt);
  Symbols given;
  for (const int source : derived.sources) given.push_back(source == 0 ? Symbol(1) : inputs[source - 1]);
  const Symbols slopes = outputs_on(derived.graph, given);
  // The difference is NaN where there is no root, even if the slopes of f are constants.
  const Symbol df_dx = (!derived.inputs.empty() && derived.inputs[0] == 0 ? slopes[0] : 0) + (inputs[0] - inputs[0]);
  for (size_t k = 0; k < slopes.size(); ++k) {
    if (derived.inputs[k] != 0) arguments.push_back(inputs[derived.inputs[k]]), partials.push_back(-slopes[k] / df_dx);
  }
  arguments.insert(arguments.end(), partials.begin(), partials.end());
  return builder.finish({{Symbol::like({.kind = graph::Node::kCustom}, arguments).node(), f.outputs[0].type}});
}

struct Implicit {
  explicit Implicit(const Context& c) : inputs(c.arguments.begin(), c.arguments.end()) {
    thread_local pointwise::CacheByWords<GraphOp> known;
    const auto& root = static_cast<const RootOp&>(c.op);
    pointwise::Words key{root.serial};
    std::vector<bool> is_differentiated(inputs.size());
    for (size_t k = kBounds; k < inputs.size(); ++k) {
      if (c.wants(k)) wanted.set(k), key.push_back(k), is_differentiated[k] = true;
    }
    op = known.find(key, [&] { return GraphOp::of(as_implicit_function(root.step->graph, is_differentiated)); });
    inputs[0] = inputs[1] = c.outputs[0];
  }

  Stack inputs;
  BitMask wanted;
  GraphOp::Pointer op;
};

// A bound that requires grad gets zeros, as from any op that is flat in it.
Tensors gradients(const Tensors& grads, const Context& c) {
  const Implicit implicit(c);
  Tensors results =
      pointwise::graph_gradients(*implicit.op, implicit.inputs, grads, implicit.wanted, nullptr, {}, nullptr);
  for (size_t k = 0; k < kBounds; ++k) {
    if (c.wants(k)) results[k] = (*GraphOp::of_text("v1 t; _flat 0 $0; return $1"))({c.arguments[k]})[0];
  }
  return results;
}

Tensors tangents(const Tensors& given, const Context& c) {
  const Implicit implicit(c);
  if (implicit.wanted.end() == 0) return {at::zeros_like(c.outputs[0])};
  Tensors of_others = given;
  of_others[0].reset(), of_others[1].reset();
  return pointwise::graph_tangents(*implicit.op, implicit.inputs, of_others);
}

TORCH_LIBRARY_FRAGMENT(gradops, library) { handle = pointwise::define_on_lists(library, "_root", "str graph", find); }

}  // namespace searching

Tensor find_root(const GraphOp& function, Stack inputs) {
  return searching::find({function.text})->call(std::move(inputs))[0];
}

}  // namespace gradops::ops::loops
