// The one autograd kernel. It records an OpNode for reverse mode, and computes the tangents of forward mode.
#include "ops/autograd/define.h"

#include <ATen/core/LegacyTypeDispatch.h>

#include "ops/autograd/modes.h"
#include "ops/autograd/node.h"
#include "ops/core/batching.h"
#include "ops/core/types.h"

namespace gradops::ops::inline autograd {
namespace {

GRADOPS_RARE void set_tangents(const KernelOp& op, Arguments arguments, Arguments outputs) {
  Context context{op, arguments, tensors_of(outputs), 0};
  Tensors tangents(op.derivative.operands());
  for (size_t k = 0; k < tangents.size(); ++k) {
    if (!arguments[k].isTensor() || !has_tangent(arguments[k].toTensor())) continue;
    tangents[k] = arguments[k].toTensor()._fw_grad(kLevel);
    context.arguments[k] = arguments[k].toTensor()._fw_primal(kLevel);
    context.wanted.set(k);
  }
  const FullPrecision guard;
  const Tensors results = hooks.tangents(op, tangents, context);
  for (size_t k = 0; k < results.size(); ++k) {
    const Tensor& output = context.outputs[k];
    if (results[k].defined()) output._set_fw_grad(results[k].to(output.scalar_type()), kLevel, /*is_inplace_op=*/false);
  }
}

GRADOPS_RARE void compute_for_modes(const KernelOp& op, Stack& stack) {
  Tensor result = op.for_modes(Call(op, op.arguments_on(stack)));
  torch::jit::drop(stack, op.arity());
  stack.emplace_back(std::move(result));
}

GRADOPS_HOT void run_below_autograd(const KernelOp& op, c10::DispatchKeySet keys, Stack& stack) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  const c10::DispatchKeySet below = keys & c10::after_ADInplaceOrView_keyset;
  const c10::DispatchKey next = below.highestPriorityTypeId();
  const bool is_next = next == c10::DispatchKey::CPU || next == c10::DispatchKey::CUDA;
  if (is_next) return compute(op, stack);
  if (op.for_modes && has_user_mode()) return compute_for_modes(op, stack);
  op.dispatch(stack, below);
}

}  // namespace

// Inlining torch's node into it would take half a minute to compile.
[[gnu::hot]] void differentiate(const KernelOp& op, c10::DispatchKeySet keys, Stack& stack) {
  if (run_if_complex(op, stack)) return;
  const Arguments given = op.arguments_on(stack);
  bool needs_node = false, needs_tangents = false;
  for (const IValue& operand : given.slice(0, op.derivative.operands())) {
    if (!operand.isTensor()) continue;
    if (!operand.toTensor().defined()) return run_below_autograd(op, keys, stack);  // which raises
    needs_node |= is_recorded(operand.toTensor());
    needs_tangents |= has_tangent(operand.toTensor());
  }
  if (!needs_node && !needs_tangents && !is_in_function()) return run_below_autograd(op, keys, stack);

  const c10::SmallVector<IValue, 6> arguments(given.begin(), given.end());
  const NodePointer<OpNode> node = needs_node ? make_node<OpNode>(op, given) : NodePointer<OpNode>();
  run_below_autograd(op, keys, stack);
  const Arguments outputs = torch::jit::last(stack, op.outputs.size());
  if (!needs_node && !needs_tangents) return hooks.see_in_function(op, arguments, outputs[0].toTensor());
  for (size_t k = 0; node && k < op.derivative.outputs; ++k) {
    const Tensor& output = outputs[k].toTensor();
    if (op.outputs[k].has_gradient()) {
      torch::autograd::impl::set_gradient_edge(output, {node, node->add_input_metadata(output)});
    } else {
      node->add_input_metadata(torch::autograd::Node::undefined_input());
    }
  }
  if (needs_tangents) set_tangents(op, arguments, outputs);
  if (node) node->save(op.derivative_for(outputs[0].toTensor()), arguments, outputs);
  hooks.follow(op, arguments, outputs[0].toTensor());
}

void implement_generic_kernels(torch::Library& library, const std::string& name,
                               c10::function_ref<StackFunction(GenericKernel)> bind) {
  using enum c10::DispatchKey;
  implement_on_devices(library, name, bind([](auto& op, auto, auto& stack) { compute(op, stack); }));
  library.impl(name.c_str(), boxed(Autograd, bind(differentiate)));
  library.impl(name.c_str(), boxed(FuncTorchBatched, bind([](auto& op, auto, auto& stack) { batch(op, stack); })));
  library.impl(name.c_str(), boxed(Batched, bind([](auto& op, auto, auto& stack) { batch_in_older_vmap(op, stack); })));
}

void define_kernels(torch::Library& library, KernelOp& op, std::vector<at::Tag> tags) {
  const std::string name = op.full_name();
  if (op.may_wait) tags.push_back(at::Tag::cudagraph_unsafe);
  op.handle = declare(library, name + op.signature(), std::move(tags));
  kernel_ops()[name] = &op;
  implement_generic_kernels(library, name,
                            [&](GenericKernel kernel) { return std::bind_front(kernel, std::cref(op)); });
  implement_autocast(library, op);
}

}  // namespace gradops::ops::inline autograd
