// The one autograd node for the forward and the backward ops of every rule.
#pragma once

#include "ops/saving_node.h"
#include "ops/torch_compat.h"

namespace gradops::ops {

// Each input's slot and edge has its number. The edge of a Python number is empty.
class RuleBackward {
 public:
  RuleBackward(const Op& op, Arguments arguments);

  // Makes slot 0 the output, from which this rule gives the slope.
  void use_output(const Rule& rule) { rule_of_output_ = &rule; }

  const Op& op() const { return op_; }
  std::string title() const { return op_.title(); }
  Stack constants() const;
  variable_list operator()(const variable_list& grads, const Context& context) const;

 private:
  void first_order(const Tensor& grad, const Context& context, variable_list& results) const;
  void higher_order(const variable_list& grads, const Context& context, variable_list& results) const;
  // The op's arguments again. `stand_in` takes the place of each tensor that was not saved, and is not read.
  Stack arguments_from(const Context& context, const Tensor& stand_in) const;
  bool passes_unchanged(int operand) const;

  const Op& op_;
  const Rule* rule_of_output_ = nullptr;
  c10::SmallVector<IValue, rules::kMostInputs + rules::kMostParameters> others_;  // None in each tensor's place
};

using Node = NodeOf<RuleBackward>;

// Its edges lead to the inputs' present histories.
NodePointer<Node> node_for(const Op& op, Arguments arguments);

// The operands that the gradients will read, as rules::Reads.
int operands_read(const Node& node);

// Saves what the gradients will read.
void save(Node& node, Arguments arguments, const Tensor& output, bool may_save_output = true);

}  // namespace gradops::ops
