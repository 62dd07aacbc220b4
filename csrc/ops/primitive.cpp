#include "ops/primitive.h"

#include <ATen/LegacyBatchedTensorImpl.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "ops/expression.h"
#include "ops/registration.h"
#include "ops/saving_node.h"
#include "ops/torch_compat.h"

namespace gradops::ops {
namespace {

// The inputs take the first slots, and the outputs the next.
struct PrimitiveBackward {
  const Primitive& primitive;
  IValue option;

  std::string title() const { return "gradops" + primitive.name; }
  Stack constants() const { return {primitive.name, option}; }

  variable_list operator()(const variable_list& grads, const Context& context) const {
    const Tensor *inputs = context.saved, *outputs = inputs + primitive.inputs.size();
    const FullPrecision guard;
    const Tensors results = primitive.derivatives->backward(grads[0], Tensors(inputs, outputs),
                                                            Tensors(outputs, outputs + primitive.output_count), option);
    return {results.begin(), results.end()};
  }
};

using PrimitiveNode = NodeOf<PrimitiveBackward>;

void save(PrimitiveNode& node, const Tensors& inputs, const Tensors& outputs) {
  const Derivatives& rules = *node.backward.primitive.derivatives;
  const int first_output = static_cast<int>(inputs.size());
  for (int k = 0; k < first_output; ++k) {
    if (rules.saved_inputs >> k & 1) node.keep(k, inputs[k], /*is_output=*/false);
  }
  for (int k = 0; k < static_cast<int>(outputs.size()); ++k) {
    if (rules.saved_outputs >> k & 1) node.keep(first_output + k, outputs[k], /*is_output=*/k == 0);
  }
}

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
  edge_list edges;
  bool needs_grad = false, has_tangent = false;
  for (int k = 0; k < primitive.derivatives->differentiable_inputs; ++k) {
    const bool wanted = inputs[k].requires_grad() && at::GradMode::is_enabled();
    edges.push_back(wanted ? torch::autograd::impl::gradient_edge(inputs[k]) : torch::autograd::Edge());
    tangents.push_back(inputs[k]._fw_grad(kLevel));
    if (tangents[k].defined()) primals[k] = inputs[k]._fw_primal(kLevel);
    needs_grad |= wanted;
    has_tangent |= tangents[k].defined();
  }
  NodePointer<PrimitiveNode> node;
  if (needs_grad) {
    node = make_node<PrimitiveNode>(PrimitiveBackward{primitive, option}, std::move(edges));
    torch::autograd::impl::set_gradient_edge(outputs[0], {node, node->add_input_metadata(outputs[0])});
  }
  if (has_tangent) {
    const FullPrecision guard;
    outputs[0]._set_fw_grad(primitive.derivatives->tangent(tangents, primals, outputs, option), kLevel,
                            /*is_inplace_op=*/false);
  }
  if (node) save(*node, inputs, outputs);
}

}  // namespace

const Primitive& define_primitive(torch::Library& library, Primitive given, std::function<void(Stack&)> compute) {
  Primitive& primitive = *new Primitive(std::move(given));  // never freed: graphs that outlive the statics point here
  TORCH_INTERNAL_ASSERT(!primitive.derivatives || primitive.inputs.size() + primitive.output_count <= Context::kSlots);
  std::string schema = primitive.name + "(";
  for (const char* input : primitive.inputs) schema += std::string("Tensor ") + input + ", ";
  schema += std::string(primitive.option) + ") -> (Tensor";
  for (size_t k = 1; k < primitive.output_count; ++k) schema += ", Tensor";
  std::vector tags{at::Tag::pt2_compliant_tag};
  if (primitive.may_wait) tags.push_back(at::Tag::cudagraph_unsafe);
  library.def(torch::schema((schema + ")").c_str()), std::as_const(tags));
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
    return (may_need_grad && at::GradMode::is_enabled()) || tensor._fw_grad(kLevel).defined();
  });
}

Tensor times(const Tensor& factor, const Tensor& x) { return times(Expression(factor), Expression(x)).tensor(); }

}  // namespace gradops::ops
