#include "ops/singular/dropped.h"

#include <ATen/SavedTensorHooks.h>
#include <ATen/ops/ones_like.h>
#include <torch/csrc/autograd/graph_task.h>

#include "ops/autograd/modes.h"
#include "ops/singular/passes.h"
#include "ops/singular/peek.h"
#include "ops/singular/watch.h"

namespace gradops::ops::singular {
namespace dropping {

// The mask behind the edge, past any sums and products with constants, which leave a slope infinite. Null if none is.
Node* mask_behind(const Edge& edge, const Tensor& like) {
  using enum NodeKind;
  Node* node = edge.function.get();
  for (int left = 4; node && left > 0; --left) {
    if (node->num_inputs() != 1 || node->input_metadata(0).shape_as_dim_vector() != like.sym_sizes()) return nullptr;
    const NodeKind kind = kind_of(*node);
    if (kind == kMask) return node;
    const auto& edges = node->next_edges();
    const bool is_linear =
        (kind != kOpaque && kind <= kSubtract) || kind == kProduct || (kind == kQuotient && edges[0].is_valid());
    if (!is_linear || std::ranges::count_if(edges, &Edge::is_valid) != 1) return nullptr;
    node = std::ranges::find_if(edges, &Edge::is_valid)->function.get();
  }
  return nullptr;
}

}  // namespace dropping

bool are_slopes_dropped(const Node& source, const pointwise::RuleOp& op, Arguments arguments, const Tensor& output) {
  // An infinite value would spoil the gradients of other operands too.
  if (!is_readable(output) || *has_entry(output, kNotFinite) || at::SavedTensorDefaultHooks::get_hooks() ||
      torch::autograd::get_current_graph_task_id() >= 0 ||
      std::ranges::count_if(source.next_edges(), &Edge::is_valid) != 1)
    return false;
  Node* mask = dropping::mask_behind(source.next_edge(0), output);
  if (!mask || watch_of(mask) || arguments[0].toTensor().is_same(output) || interpreter.has_unpack_hook(*mask))
    return false;
  const at::NoGradGuard no_grad;
  Context context{op, arguments, {output}, 1};
  const Tensor slopes = op.derivative_for(output).backward({at::ones_like(output)}, context)[0];
  try {
    return std::ranges::all_of((*mask)({slopes}),
                               [](const Tensor& x) { return !x.defined() || has_entry(x, kNotFinite) == false; });
  } catch (const c10::Error&) {
    return false;  // what the mask saved is gone or overwritten, which only a backward pass through it may report
  }
}

bool is_hooked_before_mask(const Node& source) {
  for (Node* node = source.next_edge(0).function.get();;) {
    if (!node->tensor_pre_hooks().empty() || !node->retains_grad_hooks().empty() || !node->pre_hooks().empty())
      return true;
    if (kind_of(*node) == NodeKind::kMask) return false;
    node = std::ranges::find_if(node->next_edges(), &Edge::is_valid)->function.get();
  }
}

}  // namespace gradops::ops::singular
