#include "ops/patch/stabilize/detour.h"

#include <torch/csrc/autograd/graph_task.h>

#include "ops/autograd/modes.h"
#include "ops/singular/watch.h"

namespace gradops::ops::stabilize {
namespace {

using torch::autograd::variable_list;

// Whether the running backward pass shows the gradient behind an edge to anyone, or lets anyone change it.
bool is_asked_for(const Edge& edge, bool are_all_hooked) {
  torch::autograd::Node& node = *edge.function;
  if (!node.tensor_pre_hooks().empty() || node.retains_grad_hooks().contains(edge.input_nr)) return true;
  const auto is_foreign = [](const auto& hook) { return !dynamic_cast<const singular::OwnHook*>(hook.get()); };
  if (!are_all_hooked && (!node.pre_hooks().empty() || std::ranges::any_of(node.post_hooks(), is_foreign))) return true;
  const auto* plan = torch::autograd::get_current_graph_task_exec_info();
  const auto found = plan ? plan->find(&node) : decltype(plan->end()){};
  return plan && found != plan->end() && found->second.captures_ &&
         std::ranges::any_of(*found->second.captures_,
                             [&](const auto& x) { return std::cmp_equal(x.input_idx_, edge.input_nr); });
}

// Those of the running backward pass.
const std::vector<const torch::autograd::Node*>& custom_functions() {
  const int now = torch::autograd::get_current_graph_task_id();
  thread_local std::pair<int, std::vector<const torch::autograd::Node*>> known{-1, {}};
  if (std::exchange(known.first, now) == now) return known.second;
  known.second.clear();
  if (now >= 0) {
    std::ranges::copy_if(
        *torch::autograd::get_current_graph_task_nodes_in_graph(), std::back_inserter(known.second),
        [](auto* x) { return x->num_outputs() > 0 && singular::kind_of(*x) == singular::NodeKind::kOpaque; });
  }
  return known.second;
}

class Detour final : public singular::OwnHook {
 public:
  Detour(std::vector<Edge> intermediates, std::vector<Edge> trusted, size_t written)
      : intermediates_(std::move(intermediates)), trusted_(std::move(trusted)), written_(written) {}

  variable_list operator()(const variable_list& outputs, const variable_list& inputs) override {
    if (std::ranges::none_of(intermediates_, [&](const Edge& x) { return is_asked_for(x, are_all_hooked_); }) &&
        (trusted_.empty() || std::ranges::none_of(custom_functions(), [&](auto* x) { return may_have_written(*x); })))
      return outputs;
    variable_list results(outputs.size());
    results[written_] = inputs[0];
    return results;
  }

 private:
  bool may_have_written(const torch::autograd::Node& function) const {
    const auto is_earlier = [&](const Edge& x) { return x.function->sequence_nr() < function.sequence_nr(); };
    const auto is_trusted = [&](const Edge& x) { return std::ranges::count(trusted_, x) > 0; };
    return function.sequence_nr() < end_ && std::ranges::any_of(intermediates_, is_earlier) &&
           std::ranges::any_of(function.next_edges(), is_trusted);
  }

  const std::vector<Edge> intermediates_, trusted_;
  const uint64_t end_ = at::sequence_number::peek();
  const size_t written_;
  const bool are_all_hooked_ = is_observed || is_compiling();  // by audit(), or by a tracer that keeps their lines
};

}  // namespace

void add_detour(const Tensor& result, size_t written, std::vector<Edge> intermediates, std::vector<Edge> trusted) {
  result.grad_fn()->add_post_hook(std::make_unique<Detour>(std::move(intermediates), std::move(trusted), written));
}

}  // namespace gradops::ops::stabilize
