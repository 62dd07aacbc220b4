#include "ops/pointwise/graph_op.h"

#include "ops/autograd/define.h"
#include "ops/autograd/modes.h"
#include "ops/graph/text.h"
#include "ops/pointwise/cache.h"
#include "ops/pointwise/graph_derivatives.h"
#include "ops/pointwise/launches.h"
#include "ops/pointwise/lists.h"

namespace gradops::ops::pointwise {
namespace {

std::optional<c10::OperatorHandle> graph_handle;
std::atomic<uint64_t> last_serial = 0;
thread_local Cache<std::string_view, GraphOp> graphs;

std::string_view text_of(const GraphOp& op) { return op.text.toStringView(); }

bool exceeds_float32(at::ScalarType type) {
  return type == at::kDouble || (!isFloatingType(type) && elementSize(type) > 2);
}

bool is_summed_dim(uint64_t mask, int64_t dim, int64_t rank) {
  return rank - dim <= 64 && mask >> (rank - 1 - dim) & 1;
}

}  // namespace

GraphOp::Pointer GraphOp::of_text(std::string_view text) {
  return graphs.find(text, [&] { return std::make_shared<GraphOp>(graph::read(text), std::string(text)); }, text_of);
}

GraphOp::Pointer GraphOp::of(graph::Graph graph) {
  const std::string text = graph::write(graph);
  return graphs.find(text, [&] { return std::make_shared<GraphOp>(std::move(graph), text); }, text_of);
}

GraphOp::GraphOp(graph::Graph given, std::string text)
    : ElementwiseOp(with_slots_of(given, {.name = "_graph", .title = "gradops.graph", .handle = graph_handle}),
                    derivative_of_graph(given)),
      graph(std::move(given)),
      text(std::move(text)),
      serial(++last_serial),
      needs_double(graph.needs_double() ||
                   std::ranges::any_of(outputs, [](const Slot& x) { return x.type && exceeds_float32(*x.type); })) {}

at::ScalarType GraphOp::opmath_type(const Call& call) const {
  const auto is_long = [](const IValue& x) {
    return x.isTensor() && !x.toTensor().is_floating_point() && exceeds_float32(x.toTensor().scalar_type());
  };
  return call.type == at::kDouble || needs_double || std::ranges::any_of(call.operands(), is_long) ? at::kDouble
                                                                                                   : at::kFloat;
}

KernelOp::Layouts GraphOp::lay_out(const Call& call) const {
  Layouts layouts = ElementwiseOp::lay_out(call);
  if (std::ranges::none_of(graph.outputs, [](const graph::Output& x) { return x.sum.summed; })) return layouts;
  const Layout whole = layouts.pop_back_val();
  const int64_t rank = whole.sizes.size();
  for (const auto& [node, type, sum] : graph.outputs) {
    TORCH_CHECK_VALUE(std::cmp_less_equal(std::bit_width(sum.summed), rank), title, ": the graph sums the dimension -",
                      std::bit_width(sum.summed), ", but its inputs have only ", rank);
    c10::SymDimVector sizes;
    for (int64_t d = 0; d < rank; ++d) {
      if (!is_summed_dim(sum.dropped, d, rank))
        sizes.push_back(is_summed_dim(sum.summed, d, rank) ? 1 : whole.sizes[d]);
    }
    layouts.push_back(sum.summed ? Layout::dense(sizes, contiguous_order(sizes.size())) : whole);
  }
  return layouts;
}

void GraphOp::run(const Call& call, Tensors& results) const { run_launches(*this, call, results); }

void GraphOp::dispatch(Stack& stack, std::optional<c10::DispatchKeySet> below) const {
  dispatch_lists(*this, stack, below, text);
}

size_t GraphOp::reusable_output() const {
  size_t k = outputs.size() - 1;
  while (k > 0 && graph.outputs[k].sum.summed) --k;
  return graph.outputs[k].sum.summed ? outputs.size() : k;
}

Tensors GraphOp::operator()(Stack inputs, const Tensor* reusable_grad) const {
  if (can_run_directly(inputs)) return run_directly(inputs, reusable_grad);
  const auto needs_only_autograd = [](const IValue& x) { return !x.isTensor() || is_readable(x.toTensor()); };
  if (!std::ranges::all_of(inputs, needs_only_autograd) ||
      c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::AutogradFunctionality))
    return call(std::move(inputs));
  differentiate(*this, c10::DispatchKeySet(c10::DispatchKey::CPU), inputs);
  return tensors_of(inputs);
}

void define_graph_op(torch::Library& library) {
  graph_handle = define_on_lists(library, "_graph", "str graph", [](Arguments text) -> std::shared_ptr<const KernelOp> {
    return GraphOp::of_text(text[0].toStringView());
  });
}

}  // namespace gradops::ops::pointwise
