#include "ops/pointwise/elementwise_op.h"

#include "ops/autograd/modes.h"

namespace gradops::ops::pointwise {

c10::SymDimVector ElementwiseOp::broadcast_shape(size_t operand, Arguments arguments) const {
  return c10::SymDimVector(arguments[operand].toTensor().sym_sizes());
}

KernelOp::Layouts ElementwiseOp::lay_out(const Call& call) const {
  Layouts layouts(1);
  if (const Tensor* first = common_contiguous_tensor(call.operands())) {  // the usual case, and the cheapest
    layouts[0].sizes.append(first->sizes().begin(), first->sizes().end());
    layouts[0].strides.append(first->strides().begin(), first->strides().end());
  } else {
    layouts[0] = Layout::elementwise(broadcast(call), call.operands());
  }
  return layouts;
}

bool ElementwiseOp::can_run_directly(Arguments arguments) {
  return std::ranges::all_of(arguments, [](const IValue& argument) {
    if (!argument.isTensor()) return !argument.isSymInt() && !argument.isSymFloat() && !argument.isComplexDouble();
    const Tensor& x = argument.toTensor();
    return is_plain(x) && !x.is_meta() && !x.is_complex() && x.numel() > 0 && is_final_backward({x});
  });
}

Tensors ElementwiseOp::run_directly(Arguments arguments, const Tensor* reusable_grad) const {
  const Call call(*this, arguments);
  const Layouts layouts = lay_out(call);
  Tensors results;
  for (size_t k = 0; k < outputs.size(); ++k) {
    const Layout& layout = layouts[k % layouts.size()];
    const at::ScalarType type = outputs[k].type.value_or(call.type);
    const bool reuses = reusable_grad && k == reusable_output() && reusable_grad->device() == call.device &&
                        reusable_grad->scalar_type() == type &&
                        reusable_grad->sym_sizes() == c10::SymIntArrayRef(layout.sizes) &&
                        reusable_grad->sym_strides() == c10::SymIntArrayRef(layout.strides);
    results.push_back(reuses ? *reusable_grad : layout.allocate(type, call.device));
  }
  run(call, results);
  return results;
}

}  // namespace gradops::ops::pointwise
