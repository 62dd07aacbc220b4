// An op that has kernels. Each kind (pointwise, rows, matrices) says how its outputs are laid out, and how a call
// becomes a plan for a back end.
#pragma once

#include "backends/cpu/run.h"
#include "backends/cuda/run.h"
#include "ops/core/call.h"
#include "ops/core/derivative.h"
#include "ops/core/layout.h"

namespace gradops::ops::inline core {

// Only those of graphs and loops are ever freed, and is then owned by a std::shared_ptr.
class KernelOp : public Op, public std::enable_shared_from_this<KernelOp> {
 public:
  using Layouts = c10::SmallVector<Layout, 1>;

  KernelOp(Op op, Derivative derivative);
  virtual ~KernelOp() = default;

  // Python picks the rule for DTensor by it.
  virtual const char* kind() const = 0;
  // The sizes of those dimensions of an operand that broadcast.
  virtual c10::SymDimVector broadcast_shape(size_t operand, Arguments arguments) const = 0;
  // One for each output, or one for all. Raises for bad shapes and options.
  virtual Layouts lay_out(const Call& call) const = 0;
  // Fills the outputs, or replaces them with tensors of the same layout. Not called if all are empty.
  virtual void run(const Call& call, Tensors& outputs) const = 0;
  // The one that serves for a call with this first output.
  virtual const Derivative& derivative_for(const Tensor&) const { return derivative; }
  // Replaces the arguments on the stack with the outputs: from the top of the dispatcher, or from the keys `below`.
  virtual void dispatch(Stack& stack, std::optional<c10::DispatchKeySet> below = {}) const;
  // Whether it runs a loop with an op that may meet an infinite slope. Its gradient is then NaN, unless it gets a 0.
  virtual bool hides_source() const { return false; }
  // Tells it from every other op.
  virtual std::string identity() const { return full_name(); }

  Tensors call(Stack arguments) const;

  c10::SymDimVector broadcast(const Call& call) const {
    return call.broadcast([&](size_t operand) { return broadcast_shape(operand, call.arguments); });
  }

  Derivative derivative;
};

// By their full names. They are never freed, since graphs that outlive the statics still point to them.
std::unordered_map<std::string, const KernelOp*>& kernel_ops();
const KernelOp& kernel_op(const std::string& full_name);

// The dispatcher's kernel for every device: replaces the op's arguments on the stack with its outputs.
void compute(const KernelOp& op, Stack& stack);

template <class Plan> void launch(const Plan& plan, c10::Device device) {
  if (device.is_cpu()) {
    backends::cpu::run(plan);
  } else if constexpr (backends::cuda::kBuilt) {
    backends::cuda::run(plan, device.index());
  }
}

// For a `run` that has computed its outputs with other ops. They are copied where their type or layout differs.
void take_outputs(const Tensors& computed, Tensors& outputs);

// Copies the options that are numbers or flags into a plan, in their order.
void read_options(Arguments options, double (&numbers)[kernels::kMostOptions]);

}  // namespace gradops::ops::inline core
