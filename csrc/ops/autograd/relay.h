#pragma once

#include "ops/autograd/node_pointer.h"

namespace gradops::ops::inline autograd {

// The history of a tensor that is yet to be computed. Until then its edges lead to the operands, for code that walks
// the graph. It stays only if a hook or another node has come to depend on it, and then passes the gradient on.
class Relay final : public torch::autograd::Node {
 public:
  explicit Relay(torch::autograd::edge_list edges) : Node(at::sequence_number::peek(), std::move(edges)) {
    topological_nr_ += 16;  // it must stay above the nodes that will compute it, and a rescue makes several
  }

  bool has_hooks() {
    return !tensor_pre_hooks().empty() || !pre_hooks().empty() || !post_hooks().empty() ||
           !retains_grad_hooks().empty();
  }
  void connect(torch::autograd::Edge edge) { next_edges() = {std::move(edge)}, is_connected_ = true; }

  std::string name() const override { return "GradopsRelayBackward"; }
  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs&) const override {}
  torch::autograd::variable_list apply_with_saved(const torch::autograd::variable_list& grads,
                                                  torch::dynamo::autograd::SwapSavedVariables&) override {
    return grads;
  }

 private:
  torch::autograd::variable_list apply(torch::autograd::variable_list&& grads) override {
    TORCH_CHECK(is_connected_,
                "gradops.fuse: a backward pass has reached a tensor that was never computed. Within a "
                "fused function, start it with torch.autograd.grad or backward");
    return std::move(grads);
  }

  bool is_connected_ = false;
};

}  // namespace gradops::ops::inline autograd
