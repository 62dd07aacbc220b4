#include "ops/primitive.h"

#include <ATen/LegacyBatchedTensorImpl.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/saved_variable.h>

#include "ops/expression.h"
#include "ops/registration.h"
#include "ops/torch_compat.h"

namespace gradops::ops {
namespace {

using torch::autograd::SavedVariable;
using torch::autograd::variable_list;

constexpr uint64_t kLevel = 0;

class PrimitiveNode final : public torch::autograd::Node {
 public:
  PrimitiveNode(const Primitive& primitive, IValue option, torch::autograd::edge_list&& edges)
      : Node(std::move(edges)), primitive_(primitive), option_(std::move(option)) {}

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
    const Tensors results = primitive_.derivatives->backward(grads[0], inputs, outputs, option_);
    return {results.begin(), results.end()};
  }

  const Primitive& primitive_;
  const IValue option_;
  std::vector<SavedVariable> inputs_, outputs_;
};

void differentiate(const Primitive& primitive, c10::DispatchKeySet keys, Stack& stack) {
  const Tensors inputs = tensors_of(torch::jit::last(stack, primitive.inputs.size() + 1), primitive.inputs.size());
  const IValue option = stack.back();
  {
    const at::AutoDispatchBelowADInplaceOrView guard;
    primitive.handle->redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, &stack);
  }
  if (!primitive.derivatives) return;
  const Tensors outputs = tensors_of(torch::jit::last(stack, primitive.output_count), primitive.output_count);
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
  decltype(make_node<PrimitiveNode>(primitive, option, std::move(edges))) node;
  if (needs_grad) {
    node = make_node<PrimitiveNode>(primitive, option, std::move(edges));
    torch::autograd::impl::set_gradient_edge(outputs[0], {node, node->add_input_metadata(outputs[0])});
  }
  if (has_tangent) {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    outputs[0]._set_fw_grad(primitive.derivatives->tangent(tangents, primals, outputs, option), kLevel,
                            /*is_inplace_op=*/false);
  }
  if (node) node->save(inputs, outputs);
}

}  // namespace

const Primitive& define_primitive(torch::Library& library, Primitive given, std::function<void(Stack&)> compute) {
  Primitive& primitive = *new Primitive(std::move(given));  // never freed: graphs that outlive the statics point here
  std::string schema = std::string(primitive.name) + "(";
  for (const char* input : primitive.inputs) schema += std::string("Tensor ") + input + ", ";
  schema += std::string(primitive.option) + ") -> (Tensor";
  for (size_t k = 1; k < primitive.output_count; ++k) schema += ", Tensor";
  library.def((schema + ")").c_str(), {at::Tag::pt2_compliant_tag});
  primitive.handle = find_handle(primitive.name);
  implement_on_devices(library, primitive.name, [compute](c10::DispatchKeySet, Stack& stack) { compute(stack); });
  implement(library, primitive.name, c10::DispatchKey::Autograd,
            [&](c10::DispatchKeySet keys, Stack& stack) { differentiate(primitive, keys, stack); });
  implement(library, primitive.name, c10::DispatchKey::Batched,
            [&](c10::DispatchKeySet, Stack& stack) { batch(*primitive.handle, at::ScalarType::Undefined, stack); });
  return primitive;
}

Tensors Primitive::call(const Tensors& tensors, IValue given) const {
  Stack stack(tensors.begin(), tensors.end());
  stack.push_back(std::move(given));
  handle->callBoxed(stack);
  return tensors_of(stack, stack.size());
}

Tensors tensors_of(Arguments values, size_t count) {
  Tensors tensors;
  for (size_t k = 0; k < count; ++k) tensors.push_back(values[k].toTensor());
  return tensors;
}

bool can_fuse(std::initializer_list<Tensor> tensors) {
  if (c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerFrontMode)) return false;
  return std::none_of(tensors.begin(), tensors.end(), [](const Tensor& tensor) {
    const bool may_need_grad = tensor.requires_grad() || at::isBatchedTensor(tensor);  // which hides it
    return (may_need_grad && at::GradMode::is_enabled()) || tensor._fw_grad(0).defined();
  });
}

Tensor times(const Tensor& factor, const Tensor& x) { return times(Expression(factor), Expression(x)).tensor(); }

}  // namespace gradops::ops
