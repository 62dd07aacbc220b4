#pragma once

#include "ops/core/kernel_op.h"

namespace gradops::ops::pointwise {

// An op whose operands all broadcast to one shape.
class ElementwiseOp : public KernelOp {
 public:
  using KernelOp::KernelOp;

  const char* kind() const override { return "pointwise"; }
  c10::SymDimVector broadcast_shape(size_t operand, Arguments arguments) const override;
  Layouts lay_out(const Call& call) const override;

  // Whether a kernel can take these as they are: nothing wraps them, or will differentiate the result.
  static bool can_run_directly(Arguments arguments);
  // Skips the dispatcher. If `reusable_grad` is given and fits, an output is written over it. Its memory is in the
  // cache, while a fresh block would first have to be fetched, or even mapped by the system.
  Tensors run_directly(Arguments arguments, const Tensor* reusable_grad) const;
  // The output that may overwrite an operand.
  virtual size_t reusable_output() const { return 0; }
};

}  // namespace gradops::ops::pointwise
