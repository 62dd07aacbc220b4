#include "ops/singular/poles.h"

#include <ATen/ops/full.h>
#include <ATen/ops/where.h>
#include <torch/csrc/autograd/graph_task.h>

#include <unordered_set>

#include "ops/autograd/modes.h"
#include "ops/core/registration.h"
#include "ops/singular/watch.h"

namespace gradops::ops::singular {
namespace {

// The latest operands of poles. They may be gone, so only a backward pass that lists one may look at it.
struct PoleOperand {
  std::atomic<const Node*> node;
  std::atomic<uint64_t> number;  // since another node may have taken its place
};
PoleOperand pole_operands[64];
std::atomic<size_t> pole_operands_seen = 0;

bool may_have_pole(const Node& node) {
  using enum NodeKind;
  const NodeKind kind = kind_of(node);
  return kind == kQuotient ? node.num_outputs() > 1 && node.next_edge(1).is_valid()
                           : kind == kWithPole || kind == kLoss || kind == kOther || kind == kOpaque;
}

std::unordered_set<const Node*> nodes_behind_poles() {
  const std::unordered_set<Node*>& all = *torch::autograd::get_current_graph_task_nodes_in_graph();
  std::unordered_set<const Node*> found;
  std::vector<const Node*> open;
  const auto add = [&](const Node* node) {
    if (node && node->num_outputs() > 0 && found.insert(node).second) open.push_back(node);
  };
  const auto add_next = [&](const Node& node) {
    for (const Edge& edge : node.next_edges()) add(edge.function.get());
  };
  for (const Node* node : all) {
    if (node->num_outputs() == 0) continue;
    if (may_have_pole(*node)) add_next(*node);
    const auto is_it = [=](const PoleOperand& x) {
      return x.node.load(std::memory_order_relaxed) == node && x.number == node->sequence_nr();
    };
    if (std::ranges::any_of(pole_operands, is_it)) add(node);
  }
  while (!open.empty()) {
    const Node& node = *open.back();
    open.pop_back(), add_next(node);
  }
  return found;
}

Tensors gradient_from_output(const Tensors& grads, const Context& exact) {
  const KernelOp& op = *from_output_of(static_cast<const KernelOp&>(exact.op));
  Context context(op, exact.arguments,
                  exact.outputs[0].defined() ? exact.outputs : op.call(Arguments(exact.arguments).vec()), exact.wanted);
  context.liveness = exact.liveness;
  return op.derivative.backward(grads, context);
}

std::optional<c10::OperatorHandle> follows_pole_op;

}  // namespace

bool follows_pole() {
  const int now = torch::autograd::get_current_graph_task_id();
  if (now < 0) return false;
  thread_local std::pair<int, std::unordered_set<const Node*>> known{-1, {}};
  if (known.first != now) known = {now, nodes_behind_poles()};
  return known.second.contains(torch::autograd::get_current_node().get());
}

// A compiled graph asks when its backward pass runs. The argument ties the call to that pass, and gives the device.
TORCH_LIBRARY_FRAGMENT(gradops, library) {
  follows_pole_op = declare(library, "_follows_pole(Tensor token) -> Tensor");
  library.impl("_follows_pole",
               boxed(c10::DispatchKey::CompositeExplicitAutograd, [](c10::DispatchKeySet, Stack& stack) {
                 const Tensor token = std::move(stack.back()).toTensor();
                 stack.back() = at::full({}, !token.is_meta() && follows_pole(), token.options());
               }));
}

const KernelOp* from_output_of(const KernelOp& op) {
  static const auto* all = [] {
    auto* pairs = new std::vector<std::pair<const KernelOp*, const KernelOp*>>;
    for (const std::string name : {"sigmoid", "tanh", "expm1"})
      pairs->emplace_back(&kernel_op(name), &kernel_op("_" + name + "_from_output"));
    for (const char* name : {"_rows_softmax", "_rows_softmax_of_halves"})
      pairs->emplace_back(&kernel_op(name), &kernel_op("_rows_softmax_from_output"));
    return pairs;
  }();
  const auto found = std::ranges::find(*all, &op, [](const auto& pair) { return pair.first; });
  return found == all->end() ? nullptr : found->second;
}

void note_pole(const Node& node) {
  if (!may_have_pole(node)) return;
  for (const Edge& edge : node.next_edges()) {
    if (!edge.is_valid()) continue;
    PoleOperand& slot =
        pole_operands[pole_operands_seen.fetch_add(1, std::memory_order_relaxed) % std::size(pole_operands)];
    slot.node.store(edge.function.get(), std::memory_order_relaxed),
        slot.number.store(edge.function->sequence_nr(), std::memory_order_relaxed);
  }
}

Tensors safe_gradient(const Derivative& exact, const Tensors& grads, const Context& context, bool may_be_exact) {
  if (!may_be_exact || follows_pole()) return gradient_from_output(grads, context);
  if (!is_compiling() || grads[0].is_meta()) return exact.backward(grads, context);
  Stack stack{grads[0].new_empty({0}, at::kBool)};
  follows_pole_op->callBoxed(stack);
  return {at::where(stack[0].toTensor(), gradient_from_output(grads, context)[0], exact.backward(grads, context)[0])};
}

}  // namespace gradops::ops::singular
