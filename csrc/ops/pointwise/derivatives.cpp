#include "ops/pointwise/derivatives.h"

#include <ATen/OpMathType.h>
#include <ATen/ops/scalar_tensor.h>

#include "ops/core/types.h"
#include "ops/pointwise/expression.h"
#include "ops/pointwise/parameters.h"

namespace gradops::ops::pointwise {
namespace {

const RuleOp& op_of(const Context& context) { return static_cast<const RuleOp&>(context.op); }

// Runs a backward pass of the context's rule. `grad` also stands in for the tensors that were not saved, and are not
// read.
Tensors times_slopes(Pass pass, const Tensor& grad, const Context& context) {
  const RuleOp& op = op_of(context);
  Stack stack;
  stack.reserve(1 + context.arguments.size());
  stack.emplace_back(grad);
  for (const IValue& x : Arguments(context.arguments).slice(op.is_backward())) {
    stack.push_back(x.isTensor() && !x.toTensor().defined() ? stack[0] : x);
  }
  return op.rule.ops[pass][op.form]->call(std::move(stack));
}

Expression times_slope(int operand, const Tensor& direction, const Context& context) {
  return direction.defined() ? Expression(times_slopes(pass_for(operand), direction, context)[0]) : 0;
}

GRADOPS_HOT Tensors gradients_of_value(const Tensors& grads, const Context& context) {
  const RuleOp& op = op_of(context);
  Tensors results(op.operands.size());
  int pass = 0;
  for (size_t k = 0; k < results.size(); ++k) {
    if (!context.wants(k)) continue;
    if (op.rule.info.reads[k] == rules::kNeither &&
        op.rule.constant_slope(k, read_parameters(op, context.arguments).data()) == 1) {
      results[k] = grads[0];
    } else {
      pass |= pass_for(k);
    }
  }
  if (pass == 0) return results;
  Tensors computed = times_slopes(Pass{pass}, grads[0], context);
  for (size_t k = 0, next = 0; k < results.size(); ++k) {
    if (pass & pass_for(k)) results[k] = std::move(computed[next++]);
  }
  return results;
}

Tensors tangent_of_value(const Tensors& tangents, const Context& context) {
  Expression sum = 0;
  for (size_t k = 0; k < tangents.size(); ++k) sum = sum + times_slope(k, tangents[k], context);
  return {sum.tensor()};
}

// With one operand, both modes take the same formula.
GRADOPS_HOT Tensors times_slope_at_output(const Tensors& directions, const Context& context) {
  const Rule& rule = op_of(context).rule;
  const Rule& of_output = rule.info.output_of ? rule : *find_rule(rule.info.slope_from_output);
  return of_output.ops[rules::kBackwardX][kTensors]->call({directions[0], context.outputs[0]});
}

// Differentiates a backward op in the rule's operands. Halves stay in float32, so that a sum is rounded once.
class SecondOrder {
 public:
  explicit SecondOrder(const Context& context) : op_(op_of(context)) {
    if (!op_.rule.curvature) return;
    const Arguments arguments = context.arguments;
    options_ = arguments[0].toTensor().options().dtype(at::toOpMathType(output_type(op_, arguments)));
    grad_ = widen(arguments[0]);
    if (const Rule* shortcut = op_.form == kNumberY ? op_.rule.shortcut_for(arguments[2]) : nullptr) {
      hessian_ = shortcut->curvature({widen(arguments[1])});
      return;
    }
    std::vector<Expression> expressions;
    for (size_t k = 1; k < op_.operands.size(); ++k) expressions.push_back(widen(arguments[k]));
    const auto parameters = read_parameters(op_, arguments);
    expressions.insert(expressions.end(), parameters.begin(), parameters.end());
    hessian_ = op_.rule.curvature(expressions);
  }

  // direction * grad * d(slope of `output`) / d(operand), under the zero rule.
  Expression term(size_t output, size_t operand, const Tensor& direction) const {
    const auto& [xx, xy, xz, yy, yz, zz] = hessian_;
    const Expression* entries[3][3] = {{&xx, &xy, &xz}, {&xy, &yy, &yz}, {&xz, &yz, &zz}};
    if (!direction.defined()) return 0;
    return chain(widen(direction), chain(grad_, *entries[op_.operand_of_output(output)][operand]));
  }

 private:
  Expression widen(const IValue& input) const {
    return Expression([input, options = options_] {
      if (!input.isTensor()) return at::scalar_tensor(input.toScalar(), options);
      return input.toTensor().to(c10::typeMetaToScalarType(options.dtype()));
    });
  }

  const RuleOp& op_;
  at::TensorOptions options_;
  Expression grad_ = 0;
  rules::HessianOfThree<Expression> hessian_{0, 0, 0, 0, 0, 0};
};

// What a direction at one end of a backward op adds at the other. The op is linear in its `grad`, which is input 0,
// also where that is zero.
Expression second_order_term(const SecondOrder& second_order, size_t output, size_t input, const Tensor& direction,
                             const Context& context) {
  if (input > 0) return second_order.term(output, input - 1, direction);
  return times_slope(op_of(context).operand_of_output(output), direction, context);
}

Tensors gradients_of_backward(const Tensors& grads, const Context& context) {
  const SecondOrder second_order(context);
  Tensors results(context.op.operands.size());
  for (size_t input = 0; input < results.size(); ++input) {
    if (!context.wants(input)) continue;
    Expression sum = 0;
    for (size_t k = 0; k < grads.size(); ++k) sum = sum + second_order_term(second_order, k, input, grads[k], context);
    results[input] = (sum.is_zero() ? flat(Expression(context.arguments[input].toTensor())) : sum).tensor();
  }
  return results;
}

Tensors tangents_of_backward(const Tensors& tangents, const Context& context) {
  const SecondOrder second_order(context);
  Tensors results;
  for (const Tensor& output : context.outputs) {
    Expression sum = 0;
    for (size_t k = 0; k < tangents.size(); ++k) {
      sum = sum + second_order_term(second_order, results.size(), k, tangents[k], context);
    }
    // The copy keeps a later in-place op on the output away from the tangents of the inputs.
    const Tensor tangent = (sum.is_zero() ? flat(Expression(output)) : sum).tensor();
    results.push_back(tangent.expand_as(output).to(output.scalar_type(), false, /*copy=*/true));
  }
  return results;
}

}  // namespace

Derivative derivative_from_output() { return {{{"result"}}, times_slope_at_output, times_slope_at_output}; }

Derivative derivative_of_value(const rules::Info& info) {
  if (info.output_of) return derivative_from_output();
  Derivative derivative{{}, gradients_of_value, tangent_of_value};
  for (int k = 0; k < info.operand_count(); ++k) {
    auto& reads = derivative.reads.emplace_back();
    for (int other = 0; other < info.operand_count(); ++other) {
      if (info.reads[k] >> other & 1) reads.push_back(info.operands[other]);
    }
  }
  return derivative;
}

Derivative derivative_of_backward(const rules::Info& info, Pass pass) {
  std::vector<const char*> all{"grad"};
  all.insert(all.end(), info.operands, info.operands + info.operand_count());
  return {
      {all.size(), all}, gradients_of_backward, tangents_of_backward, std::bitset<rules::kMostOperands>(pass).count()};
}

}  // namespace gradops::ops::pointwise
