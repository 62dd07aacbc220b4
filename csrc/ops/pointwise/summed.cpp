#include "ops/pointwise/summed.h"

#include <ATen/ExpandUtils.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include <utility>

#include "ops/core/registration.h"
#include "ops/pointwise/parameters.h"
#include "ops/pointwise/planning.h"
#include "ops/pointwise/reuse.h"

namespace gradops::ops::pointwise {
namespace {

std::optional<c10::OperatorHandle> summing_op;

// With the dimensions in the order of these strides. Contiguous if that is the same.
Layout layout_in_order(c10::IntArrayRef shape, c10::IntArrayRef strides) {
  c10::DimVector order;
  for (const int64_t dim : order_in_memory(strides.slice(strides.size() - shape.size()))) {
    if (shape[dim] != 1) order.push_back(dim);
  }
  const bool is_contiguous = std::ranges::is_sorted(order, std::greater());
  return Layout::dense(
      c10::SymDimVector(shape.begin(), shape.end()),
      is_contiguous ? contiguous_order(shape.size()) : order_in_memory(strides.slice(strides.size() - shape.size())));
}

// A GPU sums in one launch, with 32-bit offsets. The gradient of a CPU scalar has to move, and so is summed apart.
bool suits_gpu(Arguments operands) {
  c10::DimVector sizes;
  for (const IValue& operand : operands) {
    const Tensor& x = operand.toTensor();
    if (!x.is_cuda() || x.storage().nbytes() > INT32_MAX) return false;
    sizes = at::infer_size_dimvector(sizes, x.sizes());
  }
  return sizes.size() <= kernels::pointwise::kMostGpuDims && c10::multiply_integers(sizes) <= INT32_MAX / 8;
}

// `summed` has a bit for each output of the op that is summed to `shape`.
Tensors compute_summed(const RuleOp& op, const Call& call, c10::IntArrayRef shape, int summed,
                       const Tensor* reusable_grad = nullptr) {
  const Layout whole = op.lay_out(call)[0];
  const auto sizes = C10_AS_INTARRAYREF_SLOW(whole.sizes), strides = C10_AS_INTARRAYREF_SLOW(whole.strides);
  TORCH_CHECK_VALUE(at::is_expandable_to(shape, sizes) && c10::multiply_integers(sizes) > 0 &&
                        (!call.device.is_cuda() || suits_gpu(call.operands())),
                    op.title, ": cannot sum the shape ", sizes, " to ", shape, " on ", call.device);
  const Layout reduced = layout_in_order(shape, strides);
  Tensors results;
  for (size_t k = 0; k < op.outputs.size(); ++k) {
    const bool is_whole = !(summed >> k & 1);
    results.push_back(is_whole && reusable_grad && fits(*reusable_grad, whole, call)
                          ? *std::exchange(reusable_grad, nullptr)
                          : (is_whole ? whole : reduced).allocate(call.type, call.device));
  }
  if (!call.device.is_meta()) {
    PointwisePlan plan;
    describe_tensors(plan, call.operands(), results, sizes, strides, summed);
    op.choose_kernel(plan, op.rule, call);
    launch(plan, call.device);
  }
  for (size_t k = 0; k < results.size(); ++k) {
    if (summed >> k & 1 && !results[k].is_contiguous()) results[k] = results[k].contiguous();
  }
  return results;
}

void run_summed(c10::DispatchKeySet, Stack& stack) {
  const Stack given = torch::jit::pop(stack, 5);
  const auto* op = dynamic_cast<const RuleOp*>(&kernel_op(given[0].toStringRef()));
  Stack arguments = given[1].toListRef().vec();
  const c10::DimVector shape = given[3].toDimVector();
  const int64_t summed = given[4].toInt();
  TORCH_CHECK_VALUE(op && op->is_backward() && op->scalars == kTensors && arguments.size() == op->operands.size() &&
                        std::ssize(given[2].toListRef()) == op->rule.info.parameter_count() && summed > 0 &&
                        summed < 1 << op->outputs.size(),
                    "gradops.summed_gradients: the arguments do not suit ", given[0]);
  for (const IValue& x : given[2].toListRef()) {
    arguments.push_back(box_parameter(op->rule.info.parameters[arguments.size() - op->operands.size()], x.toDouble()));
  }
  stack.emplace_back(at::TensorList(compute_summed(*op, Call(*op, arguments), shape, static_cast<int>(summed))));
}

}  // namespace

void define_summed_gradients(torch::Library& library) {
  summing_op = declare(
      library, "_summed_gradients(str op, Tensor[] operands, float[] parameters, int[] shape, int summed) -> Tensor[]");
  implement_on_devices(library, "_summed_gradients", run_summed);
}

bool can_sum(const RuleOp& backward, Arguments arguments) {
  const auto is_tensor_or_number = [](const IValue& x) { return x.isTensor() || x.isDouble() || x.isInt(); };
  if (backward.scalars != kTensors || !std::ranges::all_of(arguments, is_tensor_or_number) ||
      !can_run_directly(arguments))
    return false;
  const Arguments operands = arguments.slice(0, backward.operands.size());
  return std::ranges::all_of(operands, [](const IValue& x) { return x.toTensor().is_cpu(); }) || suits_gpu(operands);
}

Tensors summed_gradients(const RuleOp& backward, Arguments arguments, c10::ArrayRef<c10::IntArrayRef> shapes,
                         const Tensor* reusable_grad) {
  const Call call(backward, arguments);
  const int64_t count = c10::multiply_integers(backward.broadcast(call)).expect_int();
  const auto is_whole = [&](size_t k) { return c10::multiply_integers(shapes[k]) == count; };
  Tensors results(shapes.size());
  // One pass for each shape that is summed. The first also makes the whole gradients, but for the half types, whose
  // own kernels give other bits.
  for (const bool sums : {true, false}) {
    for (size_t first = 0; first < shapes.size(); ++first) {
      if (results[first].defined() || is_whole(first) == sums) continue;
      int grad_mask = 0, summed = 0;
      c10::SmallVector<size_t, 4> members;
      for (size_t k = 0; k < shapes.size(); ++k) {
        const bool joins = is_whole(k) ? !sums || c10::elementSize(call.type) > 2 : shapes[k] == shapes[first];
        if (results[k].defined() || !joins) continue;
        grad_mask |= mask_of(backward.operand_of_output(k));
        summed |= !is_whole(k) << members.size();
        members.push_back(k);
      }
      const RuleOp& op = *backward.rule.ops[grad_mask][kTensors];
      const bool is_only_pass = members.size() == shapes.size();
      Tensors computed;
      if (sums && !c10::impl::dispatch_mode_enabled()) {  // only a mode needs to see an op
        computed =
            compute_summed(op, Call(op, arguments), shapes[first], summed, is_only_pass ? reusable_grad : nullptr);
      } else if (sums) {
        const auto parameters = read_parameters(backward, arguments);
        const Tensors operands = tensors_of(call.operands());
        Stack stack{op.name, at::TensorList(operands), c10::ArrayRef(parameters.data(), op.rule.info.parameter_count()),
                    shapes[first], summed};
        summing_op->callBoxed(stack);
        computed = tensors_of(stack[0].toListRef());
      } else {
        computed = op.call(arguments.vec());
      }
      for (size_t k = 0; k < members.size(); ++k) results[members[k]] = std::move(computed[k]);
    }
  }
  return results;
}

}  // namespace gradops::ops::pointwise
