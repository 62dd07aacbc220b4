// What every autograd node of gradops shares: the saved tensors, and the two ways to run a backward pass on them.
#pragma once

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/saved_variable.h>

#include <functional>

#include "ops/op.h"

namespace gradops::ops {

using torch::autograd::edge_list;
using torch::autograd::variable_list;

// The tensors that a node kept, each in its slot and undefined in the others, and a bit for each gradient to compute.
struct Context {
  static constexpr int kSlots = 6;  // the inputs and outputs of the largest op, which is _solve
  Tensor saved[kSlots];
  int wanted;
};

inline bool any_defined(const variable_list& grads) {
  return std::any_of(grads.begin(), grads.end(), [](const Tensor& grad) { return grad.defined(); });
}

class SavingNode : public torch::autograd::Node {
 public:
  using Node::Node;

  // An output must already have its history and its tangent.
  void keep(int slot, const Tensor& tensor, bool is_output);

  void release_variables() override;
  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs& key) const override;
  variable_list apply_with_saved(const variable_list& grads, torch::dynamo::autograd::SwapSavedVariables&) override;

 protected:
  using Function = std::function<variable_list(const variable_list& grads, const Context&)>;

  // Compiled autograd keeps function() after the node is gone, and reuses it for any node with equal constants().
  virtual Function function() const = 0;
  virtual Stack constants() const = 0;

  Context unpack();

 private:
  int wanted() const;

  c10::SmallVector<std::pair<int, torch::autograd::SavedVariable>, rules::kMostInputs> saved_;
};

// A Backward is a value without tensors. It has title(), constants(), and the call operator of a Function.
template <class Backward> class NodeOf final : public SavingNode {
 public:
  NodeOf(Backward backward, edge_list&& edges) : SavingNode(std::move(edges)), backward(std::move(backward)) {}

  std::string name() const override { return node_name(backward.title()); }

  Backward backward;

 private:
  Function function() const override { return backward; }
  Stack constants() const override { return backward.constants(); }

  // Autograd itself sums each result over the dimensions that were broadcast, and casts it to its input's type.
  variable_list apply(variable_list&& grads) override {
    return any_defined(grads) ? backward(grads, unpack()) : variable_list(num_outputs());
  }
};

}  // namespace gradops::ops
