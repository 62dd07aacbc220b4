// The autograd kernel and the node of the matrix primitives.
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/saved_variable.h>

#include "ops/linalg/primitive.h"
#include "ops/torch_compat.h"

namespace gradops::ops::matrices {
namespace {

using torch::autograd::SavedVariable;
using torch::autograd::variable_list;

constexpr uint64_t kLevel = 0;

class MatrixNode final : public torch::autograd::Node {
 public:
  MatrixNode(const Primitive& primitive, torch::autograd::edge_list&& edges)
      : Node(std::move(edges)), primitive_(primitive) {}

  void save(const Tensors& inputs, const Tensors& outputs) {
    const Derivatives& rules = *primitive_.derivatives;
    for (size_t k = 0; k < inputs.size(); ++k)
      inputs_.emplace_back(rules.saved_inputs >> k & 1 ? inputs[k] : Tensor(), false);
    for (size_t k = 0; k < outputs.size(); ++k)
      outputs_.emplace_back(rules.saved_outputs >> k & 1 ? outputs[k] : Tensor(), k == 0);
  }

  std::string name() const override { return node_name(std::string("gradops") + primitive_.name); }

  void release_variables() override {
    const std::lock_guard lock(mutex_);
    for (SavedVariable& saved : inputs_) saved.reset_data();
    for (SavedVariable& saved : outputs_) saved.reset_data();
  }

 private:
  variable_list apply(variable_list&& grads) override {
    if (!grads[0].defined()) return variable_list(num_outputs());
    Tensors inputs, outputs;
    {
      const std::lock_guard lock(mutex_);
      for (const SavedVariable& saved : inputs_) inputs.push_back(saved.unpack());
      for (const SavedVariable& saved : outputs_) outputs.push_back(saved.unpack(getptr()));
    }
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const Tensors results = primitive_.derivatives->backward(grads[0], inputs, outputs);
    return {results.begin(), results.end()};
  }

  const Primitive& primitive_;
  std::vector<SavedVariable> inputs_, outputs_;
};

}  // namespace

void differentiate(const Primitive& primitive, c10::DispatchKeySet keys, Stack& stack) {
  const Tensors inputs = tensors_of(torch::jit::last(stack, primitive.inputs.size() + 1), primitive.inputs.size());
  {
    const at::AutoDispatchBelowADInplaceOrView guard;
    primitive.handle->redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, &stack);
  }
  if (!primitive.derivatives) return;
  const Tensors outputs = tensors_of(torch::jit::last(stack, primitive.outputs.size()), primitive.outputs.size());
  Tensors tangents, primals = inputs;
  torch::autograd::edge_list edges;
  bool needs_grad = false, has_tangent = false;
  for (int k = 0; k < primitive.derivatives->differentiable_inputs; ++k) {
    const bool wanted = inputs[k].requires_grad() && at::GradMode::is_enabled();
    edges.push_back(wanted ? torch::autograd::impl::gradient_edge(inputs[k]) : torch::autograd::Edge());
    tangents.push_back(inputs[k]._fw_grad(kLevel));
    if (tangents[k].defined()) primals[k] = inputs[k]._fw_primal(kLevel);
    needs_grad |= wanted;
    has_tangent |= tangents[k].defined();
  }
  decltype(make_node<MatrixNode>(primitive, std::move(edges))) node;
  if (needs_grad) {
    node = make_node<MatrixNode>(primitive, std::move(edges));
    torch::autograd::impl::set_gradient_edge(outputs[0], {node, node->add_input_metadata(outputs[0])});
  }
  if (has_tangent) {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    outputs[0]._set_fw_grad(primitive.derivatives->tangent(tangents, primals, outputs), kLevel,
                            /*is_inplace_op=*/false);
  }
  if (node) node->save(inputs, outputs);
}

}  // namespace gradops::ops::matrices
