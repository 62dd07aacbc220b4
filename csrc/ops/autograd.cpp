// The autograd kernel: records a Node for reverse mode, and computes the tangents of forward mode.
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "ops/node.h"
#include "ops/second_order.h"
#include "ops/types.h"

namespace gradops::ops {
namespace {

void set_tangents(const Op& op, Arguments arguments, Arguments outputs) {
  Stack primals = arguments.vec();
  Tensor tangents[rules::kMostInputs];
  for (int k = 0; k < op.input_count(); ++k) {
    if (arguments[k].isTensor()) tangents[k] = arguments[k].toTensor()._fw_grad(kLevel);
    if (tangents[k].defined()) primals[k] = arguments[k].toTensor()._fw_primal(kLevel);
  }
  if (op.pass == rules::kForward && op.rule.info.output_of) primals[0] = outputs[0];
  const auto times_slope = [&](int operand, const Tensor& tangent) {
    const Arguments rest = Arguments(primals).slice(op.first_operand());
    return Expression(op.call_backward(pass_for(operand), tangent, rest)[0].toTensor());
  };
  std::optional<SecondOrder> second_order;
  if (op.pass != rules::kForward) second_order.emplace(op, primals);

  for (int output = 0; output < op.output_count(); ++output) {
    const Tensor& result = outputs[output].toTensor();
    Expression sum = 0;
    for (int k = 0; k < op.input_count(); ++k) {
      if (!tangents[k].defined()) continue;
      sum = sum + (!second_order ? times_slope(k, tangents[k])
                   : k == 0      ? times_slope(op.operand_of_output(output), tangents[k])
                                 : second_order->term(output, k - 1, tangents[k]));
    }
    Tensor tangent = (sum.is_zero() ? flat(Expression(result)) : sum).tensor();
    // The copy keeps a later in-place op on the output away from the tangents of the inputs.
    if (second_order) tangent = tangent.expand_as(result).to(result.scalar_type(), false, /*copy=*/true);
    result._set_fw_grad(tangent, kLevel, /*is_inplace_op=*/false);
  }
}

}  // namespace

void differentiate(const Op& op, c10::DispatchKeySet keys, Stack& stack) {
  if (run_if_complex(op, stack)) return;
  const auto run_below_autograd = [&] {
    const at::AutoDispatchBelowADInplaceOrView guard;
    op.handle->redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, &stack);
  };
  const Arguments given = op.arguments_on(stack);
  bool needs_grad = false, has_tangent = false;
  for (const IValue& input : given.slice(0, op.input_count())) {
    if (input.isTensor() && !input.toTensor().defined()) return run_below_autograd();  // which raises
    needs_grad |= input.isTensor() && input.toTensor().requires_grad() && at::GradMode::is_enabled();
    has_tangent |= input.isTensor() && input.toTensor()._fw_grad(kLevel).defined();
  }
  if (!needs_grad && !has_tangent) return run_below_autograd();

  const c10::SmallVector<IValue, rules::kMostInputs + rules::kMostParameters> arguments(given.begin(), given.end());
  const NodePointer<Node> node = needs_grad ? node_for(op, given) : NodePointer<Node>();
  run_below_autograd();
  const Arguments outputs = torch::jit::last(stack, op.output_count());
  for (size_t k = 0; node && k < outputs.size(); ++k) {
    const Tensor& output = outputs[k].toTensor();
    torch::autograd::impl::set_gradient_edge(output, {node, node->add_input_metadata(output)});
  }
  if (has_tangent) set_tangents(op, arguments, outputs);
  if (node) save(*node, arguments, outputs[0].toTensor());
}

}  // namespace gradops::ops
