#include "ops/autograd/function.h"

#include <ATen/OpMathType.h>

#include "ops/autograd/modes.h"
#include "ops/core/types.h"

namespace gradops::ops::inline autograd {
namespace {

// Checks the arguments, and casts the operands where they are.
Call prepare(const Op& op, Stack& arguments) {
  const Call call(op, arguments);
  for (size_t k = 0; k < op.operands.size(); ++k) {
    const auto type = op.operands[k].type.value_or(op.takes_halves ? call.type : at::toOpMathType(call.type));
    if (call.operand(k).scalar_type() != type) arguments[k] = call.operand(k).to(type);
    if (call.operand(k).device() != call.device) arguments[k] = on_device(call.operand(k), call.device);
  }
  return call;
}

struct PublicOp {
  Stack forward(Stack arguments) const {
    if (run_if_complex(op, arguments)) return arguments;
    const Call call = prepare(op, arguments);
    Tensors results = function.forward(call);
    Stack outputs;
    for (const Slot& slot : op.outputs) {
      Tensor& result = results[outputs.size()];
      const at::ScalarType type = slot.type.value_or(call.type);
      outputs.emplace_back(result.scalar_type() == type ? std::move(result) : result.to(type));
    }
    return outputs;
  }

  // Takes `count` gradients, of which any but one may be None.
  Stack backward(size_t count, const Stack& given) const {
    Stack arguments;
    Tensors grads(count);
    for (size_t k = 0; k < count; ++k) {
      if (given[k].isNone()) continue;
      arguments.assign(given.begin() + count - 1, given.end());
      arguments[0] = given[k];
      prepare(backward_op, arguments);
      grads[k] = arguments[0].toTensor();
    }
    TORCH_CHECK_VALUE(!arguments.empty(), backward_op.title, ": at least one gradient must be a tensor");
    const FullPrecision guard;
    const Tensors results = function.backward(Call(within_backward, Arguments(arguments).slice(1)), grads);
    Stack gradients;
    for (size_t k = 0; k < backward_op.outputs.size(); ++k) {
      gradients.emplace_back(like_operand(results[k], given[count + k].toTensor()));
    }
    return gradients;
  }

  Function function;
  Op op, backward_op;
  Op within_backward;  // `op`, under the title of `backward_op`
};

}  // namespace

void define_function(torch::Library& library, Op op, Function function) {
  Op backward{.name = op.name + "_backward", .operands = {{"grad"}}, .options = op.options};
  backward.takes_halves = op.takes_halves;
  backward.title = op.title + "_backward";
  for (const Slot& operand : op.operands) {
    backward.operands.push_back(operand);
    if (!operand.type) backward.outputs.push_back(operand);
  }
  PublicOp& both = *new PublicOp{std::move(function), op, backward};  // it lives as long as the dispatcher
  both.op.handle = define_composite(library, op.name + op.signature(), std::bind_front(&PublicOp::forward, &both));
  both.backward_op.handle =
      define_composite(library, backward.name + backward.signature(), std::bind_front(&PublicOp::backward, &both, 1));
  if (const size_t count = both.function.differentiable; count > 1) {
    std::string schema = backward.name + ".each(";
    for (size_t k = 0; k < count; ++k) schema += c10::str("Tensor? grad_", op.outputs[k].name, ", ");
    schema += backward.signature().substr(std::strlen("(Tensor grad, "));
    define_composite(library, schema, std::bind_front(&PublicOp::backward, &both, count));
  }
  both.within_backward = both.op;
  both.within_backward.title = backward.title;
  implement_autocast(library, both.op);
}

Tensors KernelCall::gradients(const Call& caller, Tensors grads, int wanted) && {
  TORCH_CHECK_NOT_IMPLEMENTED(op.derivative.backward, caller.op.title, ": the op has no derivative");
  op.complete(arguments);
  const KernelOp::Layouts layouts = op.lay_out(Call(op, arguments));
  for (size_t k = 0; k < grads.size(); ++k) {
    if (grads[k].defined()) check_grad(caller, grads[k], layouts[k].sizes);
  }
  wanted &= (1 << op.derivative.operands()) - 1;
  const bool reads_outputs = op.derivative.saved_for(wanted).end() > op.operands.size();
  grads.resize(op.derivative.outputs);
  return op.derivative.backward(
      grads, {op, arguments, reads_outputs ? op.call(arguments) : Tensors(op.outputs.size()), BitMask(wanted)});
}

Function calling(std::function<KernelCall(const Call&)> kernel_call, size_t differentiable) {
  return {[=](const Call& call) { return kernel_call(call).outputs(); },
          [=](const Call& call, const Tensors& grads) { return kernel_call(call).gradients(call, grads); },
          differentiable};
}

void check_grad(const Call& call, const Tensor& grad, c10::SymIntArrayRef shape_of_output) {
  TORCH_CHECK(grad.sym_sizes() == shape_of_output, call.op.title, ": grad must have the output's shape ",
              shape_of_output);
}

Tensor like_operand(const Tensor& gradient, const Tensor& operand) {
  Tensor summed = gradient.sum_to_size_symint(operand.sym_sizes());
  if (summed.device() != operand.device() && !summed.is_meta()) summed = summed.to(operand.device());  // a CPU scalar
  return operand.is_floating_point() ? summed.to(operand.scalar_type()) : summed;
}

}  // namespace gradops::ops::inline autograd
