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

class Detour final : public singular::OwnHook {
 public:
  Detour(std::vector<Edge> intermediates, size_t written)
      : intermediates_(std::move(intermediates)), written_(written) {}

  variable_list operator()(const variable_list& outputs, const variable_list& inputs) override {
    if (std::ranges::none_of(intermediates_, [&](const Edge& x) { return is_asked_for(x, are_all_hooked_); }))
      return outputs;
    variable_list results(outputs.size());
    results[written_] = inputs[0];
    return results;
  }

 private:
  const std::vector<Edge> intermediates_;
  const size_t written_;
  const bool are_all_hooked_ = is_observed || is_compiling();  // by audit(), or by a tracer that keeps their lines
};

}  // namespace

void add_detour(const Tensor& result, size_t written, std::vector<Edge> intermediates) {
  result.grad_fn()->add_post_hook(std::make_unique<Detour>(std::move(intermediates), written));
}

}  // namespace gradops::ops::stabilize
