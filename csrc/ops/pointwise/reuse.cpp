#include "ops/pointwise/reuse.h"

#include <c10/core/impl/TorchDispatchModeTLS.h>

#include "ops/autograd/modes.h"

namespace gradops::ops::pointwise {

bool can_run_directly(Arguments arguments) {
  using enum c10::DispatchKey;
  constexpr c10::DispatchKeySet kWrappers{Python,  Functionalize, FuncTorchBatched, FuncTorchGradWrapper,
                                          Batched, Negative,      ZeroTensor};
  return std::ranges::all_of(arguments, [&](const IValue& argument) {
    if (!argument.isTensor()) return !argument.isSymInt() && !argument.isSymFloat() && !argument.isComplexDouble();
    const Tensor& x = argument.toTensor();
    return is_dense(x) && !x.key_set().has_any(kWrappers) && !x.is_complex() && x.numel() > 0 && is_final_backward({x});
  });
}

bool fits(const Tensor& reusable_grad, const Layout& layout, const Call& call) {
  return reusable_grad.device() == call.device && reusable_grad.scalar_type() == call.type &&
         reusable_grad.sym_sizes() == c10::SymIntArrayRef(layout.sizes) &&
         reusable_grad.sym_strides() == c10::SymIntArrayRef(layout.strides);
}

Tensors call_reusing(const KernelOp& op, Stack arguments, const Tensor* reusable_grad, size_t output) {
  if (!reusable_grad || c10::impl::dispatch_mode_enabled() || !can_run_directly(arguments))
    return op.call(std::move(arguments));
  const Call call(op, arguments);
  const Layout layout = op.lay_out(call)[0];
  if (!fits(*reusable_grad, layout, call)) return op.call(std::move(arguments));
  Tensors results;
  for (size_t k = 0; k < op.outputs.size(); ++k)
    results.push_back(k == output ? *reusable_grad : layout.allocate(call.type, call.device));
  op.run(call, results);
  return results;
}

}  // namespace gradops::ops::pointwise
