// The one autograd node, for every op that has kernels.
#pragma once

#include <torch/csrc/autograd/saved_variable.h>

#include "ops/autograd/node_pointer.h"
#include "ops/core/kernel_op.h"

namespace gradops::ops::inline autograd {

using torch::autograd::variable_list;

// Stands between a node and its op's derivative.
struct BackwardFilter {
  virtual ~BackwardFilter() = default;
  virtual Tensors backward(const Derivative& derivative, const Tensors& grads, Context& context) = 0;
  // The one for compiled autograd, which runs each node on its own and outlives it. It has static storage, or is null.
  virtual BackwardFilter* stand_in() { return this; }
};

class OpNode final : public torch::autograd::Node {
 public:
  // Its edges lead to the operands' present histories.
  OpNode(const KernelOp& op, Arguments arguments);

  // The operands that have an edge.
  BitMask connected() const;
  // Saves what those operands' gradients read. The outputs must already have their histories and their tangents.
  void save(const Derivative& derivative, Arguments arguments, Arguments outputs);

  // Call it after save(), for a node that takes the place of several of torch's. Each output may then have a backward
  // pass of its own, and with no `reads` any number. torch would not have saved the `exposed` arguments, so a change to
  // one raises even under saved-tensor hooks, and if it shows at either end, even where no version counts it.
  void stand_for_several_ops(Arguments arguments, const BitMask& exposed, bool reads);

  const KernelOp& op() const { return backward_.op; }
  // The arguments, with undefined tensors.
  Arguments constants() const { return backward_.arguments; }

  std::shared_ptr<BackwardFilter> filter;
  bool is_regular = false;  // its call is known to have no singular entry

  // "gradops.log_sigmoid" gives "GradopsLogSigmoidBackward".
  std::string name() const override;
  void release_variables() override;
  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs& key) const override;
  variable_list apply_with_saved(const variable_list& grads, torch::dynamo::autograd::SwapSavedVariables&) override;

 private:
  variable_list apply(variable_list&& grads) override;
  BitMask wanted() const;
  Tensors unpack();
  void note_backward(const variable_list& grads);

  // All but the tensors. Compiled autograd keeps a copy after the node is gone.
  struct Backward {
    variable_list operator()(const variable_list& grads, Tensors saved, BitMask wanted,
                             decltype(Context::shape_of) shape_of = {}, bool owns_grad = false,
                             BackwardFilter* filter = nullptr) const;

    const KernelOp& op;
    std::shared_ptr<const KernelOp> owner;  // of a graph's op
    const Derivative* derivative;
    c10::SmallVector<IValue, 3> arguments;  // with undefined tensors
    BitMask slots;                          // those that were saved
  } backward_;
  c10::SmallVector<torch::autograd::SavedVariable, 2> saved_;

  struct Several {
    std::vector<bool> awaits_gradient;  // for each output
    bool reads;
    struct Exposed {
      Tensor tensor;  // undefined under hooks, which are to free it
      c10::VariableVersion counter;
      uint32_t version;
      uint64_t ends;
    };
    std::vector<Exposed> exposed;
  };
  std::unique_ptr<Several> several_;
};

}  // namespace gradops::ops::inline autograd
