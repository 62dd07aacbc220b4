// The one autograd node, for the forward and the backward ops of every rule.
#pragma once

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/saved_variable.h>

#include "ops/op.h"

namespace gradops::ops {

// An edge for each of the op's inputs.
torch::autograd::edge_list edges_of(const Op& op, Arguments arguments);

// Has one edge for each of the op's inputs, and an empty one for a number.
class Node final : public torch::autograd::Node {
 public:
  Node(const Op& op, Arguments arguments, torch::autograd::edge_list&& edges);

  // The operands that the gradients will read, as rules::Reads.
  int operands_read() const;

  // Saves what the gradients will read. The output must already have its history and its tangent.
  void save(Arguments arguments, const Tensor& output, bool may_save_output = true);

  std::string name() const override;
  void release_variables() override;

 private:
  torch::autograd::variable_list apply(torch::autograd::variable_list&& grads) override;
  void first_order(const Tensor& grad, torch::autograd::variable_list& results);
  void higher_order(const torch::autograd::variable_list& grads, torch::autograd::variable_list& results);
  // The op's arguments again. `stand_in` takes the place of each tensor that was not saved, and is not read.
  Stack unpack(const Tensor& stand_in);
  bool passes_unchanged(int operand) const;

  const Op& op_;
  const Rule* rule_of_output_ = nullptr;  // set if the output is saved in place of the input
  c10::SmallVector<IValue, rules::kMostInputs + rules::kMostParameters> others_;  // None in each tensor's place
  std::optional<torch::autograd::SavedVariable> saved_[rules::kMostInputs];
};

}  // namespace gradops::ops
