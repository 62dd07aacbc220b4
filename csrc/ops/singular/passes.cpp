#include "ops/singular/passes.h"

#include <ATen/ops/ones_like.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <deque>
#include <unordered_set>

#include "ops/autograd/define.h"
#include "ops/autograd/modes.h"
#include "ops/singular/watch.h"

namespace gradops::ops::singular {
namespace passes {

// After a hidden source, the checkpoints of this many passes count as sources. Later ones give NaN for a mask.
constexpr int kPassesAfterHiddenSource = 64;
std::atomic<int> passes_with_hidden_source = 0;

// The nodes that a pass has made already have the zero rule's result built in, and are not followed.
struct Derivatives {
  uint64_t thread, first, end;  // in sequence numbers
};
constexpr uint64_t kStillRunning = UINT64_MAX;
constexpr size_t kMostDerivatives = 256;  // of passes
std::deque<Derivatives> derivatives;
std::mutex mutex;

bool is_derivative(const Node& node) {
  return std::ranges::any_of(derivatives, [&](const Derivatives& x) {
    return x.first <= node.sequence_nr() && node.sequence_nr() < x.end && x.thread == node.thread_id();
  });
}

// Each after those behind its edges. A chain may be too long for recursion.
std::vector<Node*> nodes_behind(c10::ArrayRef<Edge> roots) {
  std::vector<Node*> sorted;
  std::unordered_set<const Node*> seen;
  std::vector<std::pair<Node*, size_t>> path;  // with the next edge of each
  const auto enter = [&](const Edge& edge) {
    if (edge.is_valid() && seen.insert(edge.function.get()).second) path.emplace_back(edge.function.get(), 0);
  };
  for (const Edge& root : roots) {
    for (enter(root); !path.empty();) {
      const auto [node, edge] = path.back();
      ++path.back().second;
      edge < node->num_outputs() ? enter(node->next_edge(edge)) : (sorted.push_back(node), path.pop_back());
    }
  }
  return sorted;
}

bool is_checkpoint(const Node& node) {
  return kind_of(node) == NodeKind::kOpaque && node.name().find("Checkpoint") != std::string::npos;
}

// The 0 that a Function passes to a backward pass of its own need not be a mask.
void hand_into(Node& function, c10::ArrayRef<Edge> roots, c10::ArrayRef<Tensor> grads) {
  Watch* outer = watch_of(&function);
  for (size_t k = 0; k < roots.size(); ++k) {
    Watch* root = watch_of(roots[k].function.get());
    if (!root || !root->is_lasting || !is_usable(grads[k])) continue;
    const Tensors witnesses =
        outer && outer->is_lasting ? outer->witnesses_for(grads[k]) : Tensors{at::ones_like(grads[k], at::kBool)};
    root->receive({Flow::kNextPass, roots[k].input_nr, grads[k], witnesses, /*is_covered=*/false});
  }
}

void see_unrecorded(const KernelOp& op, Arguments arguments, const Tensor& output) {
  if (is_readable(output) && output.is_floating_point() && may_be_singular(op, arguments, output)) note_hidden_source();
}

[[maybe_unused]] const bool is_seeing = (hooks.see_in_function = see_unrecorded, true);

}  // namespace passes

void listen_to_passes() {
  if (static std::atomic<bool> has_asked; !has_asked.exchange(true)) interpreter.report_passes();
}

bool awaits_pass() { return watches_for_passes > 0 || passes::passes_with_hidden_source > 0; }

void note_hidden_source() { passes::passes_with_hidden_source = passes::kPassesAfterHiddenSource, listen_to_passes(); }

void begin_pass(c10::ArrayRef<Edge> roots, c10::ArrayRef<Tensor> grads, bool creates_graph, bool has_inner_inputs) {
  using namespace passes;
  const auto running = torch::autograd::get_current_node();
  {
    const std::lock_guard lock(mutex);
    const bool has_hidden_source = passes_with_hidden_source > 0;
    passes_with_hidden_source -= has_hidden_source && !running;
    for (Node* node : nodes_behind(roots)) {
      if (is_derivative(*node)) continue;
      follow_far(*node, has_inner_inputs);
      if (has_hidden_source && is_checkpoint(*node)) watch_checkpoint(*node);
    }
    if (creates_graph)
      derivatives.push_back({at::RecordFunction::currentThreadId(), at::sequence_number::peek(), kStillRunning});
    if (derivatives.size() > kMostDerivatives) derivatives.pop_front();
  }
  if (running && kind_of(*running) == NodeKind::kOpaque) hand_into(*running, roots, grads);
}

void end_pass(bool creates_graph) {
  using namespace passes;
  const std::lock_guard lock(mutex);
  const auto own = std::find_if(derivatives.rbegin(), derivatives.rend(), [](const Derivatives& x) {
    return x.end == kStillRunning && x.thread == at::RecordFunction::currentThreadId();
  });
  if (creates_graph && own != derivatives.rend()) own->end = at::sequence_number::peek();
}

bool precedes_unwatched(const Node& node) {
  const int now = torch::autograd::get_current_graph_task_id();
  thread_local std::pair<int, std::unordered_set<const Node*>> known{-1, {}};
  if (now < 0) return false;
  if (std::exchange(known.first, now) != now) {
    const std::lock_guard lock(passes::mutex);
    known.second.clear();
    for (const Node* other : *torch::autograd::get_current_graph_task_nodes_in_graph()) {
      if (watch_of(other) || passes::is_derivative(*other)) continue;
      for (const Edge& edge : other->next_edges()) known.second.insert(edge.function.get());
    }
  }
  return known.second.contains(&node);
}

}  // namespace gradops::ops::singular
