// Public ops that are made of ops with kernels. Each comes with its `<name>_backward`.
#pragma once

#include "ops/core/kernel_op.h"
#include "ops/core/registration.h"

namespace gradops::ops::inline autograd {

// Both get a call whose operands have been cast to the type that the op computes in.
struct Function {
  // Outputs beyond those of the op are dropped.
  std::function<Tensors(const Call&)> forward;
  // From the gradients of the leading outputs to those of the operands, in the shape that they broadcast to. An
  // undefined gradient is zero, and at least one is defined.
  std::function<Tensors(const Call&, const Tensors& grads)> backward;
  // How many outputs have a gradient. With several, the overload `<name>_backward.each` takes one for each.
  size_t differentiable = 1;
};

void define_function(torch::Library& library, Op op, Function function);

// The arguments with which a public op calls an op with kernels.
struct KernelCall {
  Tensors outputs() && { return op.call(std::move(arguments)); }
  // Those of the op's differentiable operands that have a bit in `wanted`, from those of its leading outputs.
  Tensors gradients(const Call& caller, Tensors grads, int wanted = ~0) &&;

  const KernelOp& op;
  Stack arguments;
};

// The function that makes one such call. Its operands and outputs are the leading ones of that call.
Function calling(std::function<KernelCall(const Call&)> kernel_call, size_t differentiable = 1);

void check_grad(const Call& call, const Tensor& grad, c10::SymIntArrayRef shape_of_output);

// A gradient in its operand's shape, device and float type.
Tensor like_operand(const Tensor& gradient, const Tensor& operand);

}  // namespace gradops::ops::inline autograd
