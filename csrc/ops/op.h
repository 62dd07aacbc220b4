// Rules as the dispatcher sees them. All code here is generic: it reads a Rule's description, and takes its
// arguments as a boxed list of (gradient), operands and parameters, in which an operand may be a Python number.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <ATen/core/stack.h>

#include <memory>
#include <string>
#include <vector>

#include "plan.h"

namespace c10 {
class OperatorHandle;
}

namespace gradops::ops {

using at::Tensor;
using c10::IValue;
using rules::Pass;
using Arguments = c10::ArrayRef<IValue>;
using torch::jit::Stack;

// The only level of forward mode: torch.func nests it by wrapping tensors instead.
constexpr uint64_t kLevel = 0;

class Expression;
struct Op;

// Which operand of a binary op is a Python number. Each form is an overload.
enum Form { kTensors, kNumberX, kNumberY, kForms };

constexpr bool is_number(Form form, int operand) { return form == (operand == 0 ? kNumberX : kNumberY); }

struct Rule {
  rules::Info info;
  int family, index;
  bool has_forward, has_integer, needs_nonzero_integer_y;
  // Null if the second derivatives are zero. Takes the operands and the parameters.
  rules::Hessian<Expression> (*curvature)(const std::vector<Expression>&);
  // The value of a partial that reads no operand.
  double (*constant_slope)(int operand, const double* parameters);
  const char* (*shortcut)(double y);
  const Op* ops[rules::kPasses][kForms];

  // The unary rule that stands in when the second operand is `y`, or null.
  const Rule* shortcut_for(const IValue& y) const;
};

// One overload in the dispatcher: a pointwise pass of a rule. Its outputs have the shape of all inputs broadcast.
struct Op {
  const Rule& rule;
  Pass pass;
  Form form;
  std::string name, overload;
  std::shared_ptr<c10::OperatorHandle> handle;

  int first_operand() const { return pass != rules::kForward; }
  int input_count() const { return first_operand() + rule.info.operand_count(); }
  int argument_count() const { return input_count() + rule.info.parameter_count(); }
  int output_count() const { return pass == rules::kBackwardXY ? 2 : 1; }
  // In a backward pass, the operand whose gradient an output is.
  int operand_of_output(int output) const { return pass == rules::kBackwardY ? 1 : output; }
  const char* input_name(int input) const {
    return input < first_operand() ? "grad" : rule.info.operands[input - first_operand()];
  }
  // The op's public name, which every error starts with.
  std::string title() const;

  Arguments arguments_on(const Stack& stack) const { return torch::jit::last(stack, argument_count()); }
  // Dispatches from the top, and returns the outputs.
  Stack call(Stack arguments) const;
  // Calls one backward pass of the same rule, on this op's operands and parameters.
  Stack call_backward(Pass backward, const Tensor& grad, Arguments operands_and_parameters) const;
};

std::vector<Rule>& all_rules();
const Rule& find_rule(std::string_view name);

// "gradops.log_sigmoid" gives "GradopsLogSigmoidBackward".
std::string node_name(const std::string& title);

constexpr Pass pass_for(int operand) { return operand == 0 ? rules::kBackwardX : rules::kBackwardY; }

// The dispatcher's kernels. Each replaces an op's arguments on the stack with its outputs.
void compute(const Op&, Stack&);
void differentiate(const Op&, c10::DispatchKeySet, Stack&);
void autocast(const Op&, c10::DispatchKeySet, Stack&);
// Runs a forward op with its first operand, which must be able to hold the result, as the output.
void overwrite(const Op&, Arguments);
// For any op whose tensors broadcast from the right. `type` is that of its outputs.
void batch(const c10::OperatorHandle&, at::ScalarType type, Stack&);

}  // namespace gradops::ops
