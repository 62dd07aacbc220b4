// Rules as the dispatcher sees them. A rule becomes an op for its value, and one for each set of its gradients.
#pragma once

#include "ops/graph/graph.h"
#include "ops/pointwise/elementwise_op.h"

namespace gradops::ops::pointwise {

using graph::Rule, graph::find_rule, graph::rule_named, graph::mask_of, rules::GradMask;

// Which operand of a binary op is a Python number.
enum ScalarOverload { kTensors, kScalarX, kScalarY, kScalarOverloads };

constexpr bool is_number(ScalarOverload scalars, int operand) {
  return scalars != kTensors && operand == (scalars == kScalarY);
}

// Its operands are the incoming gradient, in a backward pass, and the rule's.
class RuleOp final : public ElementwiseOp {
 public:
  RuleOp(const Rule& rule, GradMask grad_mask, ScalarOverload scalars);

  Layouts lay_out(const Call& call) const override;
  // An output may be the first operand itself, with any strides.
  void run(const Call& call, Tensors& outputs) const override;
  const Derivative& derivative_for(const Tensor& output) const override;

  // The unary rule that stands in when the last operand is one of a few numbers, or null.
  const Rule* shortcut_for(Arguments arguments) const;
  bool is_backward() const { return grad_mask != rules::kForward; }
  // In a backward pass: the rule's operand whose gradient an output is.
  int operand_of_output(size_t output) const;

  const Rule& rule;
  const GradMask grad_mask;
  const ScalarOverload scalars;

 private:
  Derivative from_output_;
};

// Null where a rule has no such op.
inline const RuleOp* rule_ops[graph::kMostRules][rules::kGradMasks][kScalarOverloads];

inline const RuleOp& rule_op(const Rule& rule, int grad_mask = rules::kForward, ScalarOverload scalars = kTensors) {
  return *rule_ops[rule.number][grad_mask][scalars];
}

// The graph of one kernel. An argument is the input of its number, unless `constants` has it.
graph::Graph graph_of_kernel(const Rule& rule, GradMask grad_mask, const std::vector<bool>& is_number,
                             c10::ArrayRef<std::optional<double>> constants);

}  // namespace gradops::ops::pointwise
