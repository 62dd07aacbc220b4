// Rules as the dispatcher sees them. A rule becomes an op for its value, and one for each set of its gradients.
#pragma once

#include "ops/core/kernel_op.h"

namespace gradops::ops::pointwise {

using rules::GradMask;

class Symbol;
class RuleOp;

// Which operand of a binary op is a Python number. Each form is an overload.
enum ScalarOverload { kTensors, kScalarX, kScalarY, kScalarOverloads };

constexpr bool is_number(ScalarOverload scalars, int operand) {
  return scalars != kTensors && operand == (scalars == kScalarY);
}
constexpr GradMask mask_of(int operand) { return GradMask{1 << operand}; }

// A rule struct, described to code that is no template.
struct Rule {
  rules::Info info;
  int family, index;
  bool has_value, has_integer, needs_nonzero_integer_y, is_light, stands_alone;
  // For each partial, the operands that it reads only to compare them. As in torch, it gives those no gradient.
  rules::Reads only_compared[rules::kMostOperands];
  // Null if the second derivatives are zero. Takes the operands and the parameters.
  rules::HessianOfThree<Symbol> (*curvature)(const std::vector<Symbol>&);
  // The value of a partial that reads no operand.
  double (*constant_slope)(int operand, const double* parameters);
  const char* (*shortcut)(double y);
  const RuleOp* ops[rules::kGradMasks][kScalarOverloads];
  const Rule *output_of, *from_output;  // the rule that info.output_of names, and the one that names this. Or null

  // The unary rule that stands in when the second operand is `y`, or null.
  const Rule* shortcut_for(const IValue& y) const;
  kernels::pointwise::KernelId kernel(GradMask grad_mask) const {
    return {uint8_t(family), uint8_t(index), uint8_t(grad_mask)};
  }
  // Whether float32 cannot hold one of these parameters.
  bool needs_double(const double* parameters) const;
};

std::vector<Rule>& all_rules();
// Null if there is none.
const Rule* find_rule(std::string_view name);
const Rule& rule_named(std::string_view name);

// An op whose operands all broadcast to its outputs.
class ElementwiseOp : public KernelOp {
 public:
  using KernelOp::KernelOp;

  const char* kind() const override { return "pointwise"; }
  c10::SymDimVector broadcast_shape(size_t operand, Arguments arguments) const override;
  Layouts lay_out(const Call& call) const override;
};

// Its operands are the incoming gradient, in a backward pass, and the rule's.
class RuleOp final : public ElementwiseOp {
 public:
  RuleOp(const Rule& rule, GradMask grad_mask, ScalarOverload scalars);

  Layouts lay_out(const Call& call) const override;
  // An output may be the first operand itself, with any strides.
  void run(const Call& call, Tensors& outputs) const override;
  const Derivative& derivative_for(const Tensor& output) const override;

  // Completes a plan whose tensors are described.
  void choose_kernel(kernels::pointwise::PointwisePlan& plan, const Rule& with_kernel, const Call& call) const;

  bool is_backward() const { return grad_mask != rules::kForward; }
  // In a backward pass: the rule's operand whose gradient an output is.
  int operand_of_output(size_t output) const;

  const Rule& rule;
  const GradMask grad_mask;
  const ScalarOverload scalars;

 private:
  Derivative from_output_;
};

}  // namespace gradops::ops::pointwise
