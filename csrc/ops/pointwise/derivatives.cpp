#include "ops/pointwise/derivatives.h"

#include "ops/pointwise/fused_op.h"
#include "ops/pointwise/parameters.h"
#include "ops/pointwise/reuse.h"
#include "ops/pointwise/summed.h"

namespace gradops::ops::pointwise {
namespace {

const RuleOp& op_of(const Context& context) { return static_cast<const RuleOp&>(context.op); }

// The arguments of a backward pass of the context's rule. `grad` also stands in for the tensors that were not saved,
// and are not read.
Stack backward_arguments(const Tensor& grad, const Context& context) {
  Stack stack;
  stack.reserve(1 + context.arguments.size());
  stack.emplace_back(grad);
  for (const IValue& x : context.arguments) stack.push_back(x.isTensor() && !x.toTensor().defined() ? stack[0] : x);
  return stack;
}

// The call as a formula, and its inputs.
std::pair<std::shared_ptr<const Formula>, Arguments> as_formula(const Context& context) {
  const RuleOp& op = op_of(context);
  const Arguments arguments = context.arguments;
  const Rule* shortcut = op.scalars == kScalarY ? op.rule.shortcut_for(arguments[op.operands.size() - 1]) : nullptr;
  const size_t inputs = op.operands.size() - (shortcut != nullptr);
  std::string taken, text = std::to_string(inputs) + ";", returned = " return";
  for (size_t k = 0; k < inputs; ++k) taken += " $" + std::to_string(k);
  const auto parameters = read_parameters(op, arguments);
  for (int k = 0; k < op.rule.info.parameter_count(); ++k) {
    const IValue& given = arguments[op.operands.size() + k];
    append_number(taken, given.isScalar() ? given.toScalar().toDouble() : parameters[k]);  // fixes a symbolic one
  }
  for (size_t k = 0; k < op.outputs.size(); ++k) {
    const int grad_mask = op.is_backward() ? mask_of(op.operand_of_output(k)) : 0;
    text.append(" ")
        .append((shortcut ? shortcut : &op.rule)->info.name)
        .append(" " + std::to_string(grad_mask) + taken + ";");
    returned += " $" + std::to_string(inputs + k);
  }
  return {Formula::parse(text + returned), arguments.slice(0, inputs)};
}

bool is_broadcast(size_t operand, const Tensor& grad, const Context& context) {
  if (!context.shape_of || context.op.operands.size() == 1 || op_of(context).scalars != kTensors) return false;
  const std::optional<c10::IntArrayRef> shape = c10::asIntArrayRefSlowOpt(context.shape_of(operand));
  return shape && !grad.unsafeGetTensorImpl()->has_symbolic_sizes_strides() &&
         c10::multiply_integers(*shape) < grad.numel();
}

GRADOPS_RARE Tensors run_summed_if_possible(const RuleOp& backward, Stack arguments, const Context& context,
                                            const Tensor* reusable_grad) {
  if (!can_sum(backward, arguments)) return backward.call(std::move(arguments));
  c10::SmallVector<c10::IntArrayRef, 4> shapes;
  for (size_t k = 0; k < backward.outputs.size(); ++k) {
    shapes.push_back(C10_AS_INTARRAYREF_SLOW(context.shape_of(backward.operand_of_output(k))));
  }
  return summed_gradients(backward, arguments, shapes, reusable_grad);
}

GRADOPS_HOT Tensors gradients_of_value(const Tensors& grads, const Context& context) {
  const RuleOp& op = op_of(context);
  Tensors results(op.operands.size());
  int grad_mask = 0;
  bool sums = false;
  for (size_t k = 0; k < results.size(); ++k) {
    if (!context.wants(k)) continue;
    const bool is_summed = is_broadcast(k, grads[0], context);
    sums |= is_summed;
    if (op.rule.info.reads[k] == rules::kNeither &&
        op.rule.constant_slope(k, read_parameters(op, context.arguments).data()) == 1 &&
        !(is_summed && can_sum(op, backward_arguments(grads[0], context)))) {
      results[k] = grads[0];
    } else {
      grad_mask |= mask_of(k);
    }
  }
  if (grad_mask == 0) return results;
  const RuleOp& backward = *op.rule.ops[grad_mask][op.scalars];
  Stack arguments = backward_arguments(grads[0], context);
  const Tensor* reusable_grad =
      grad_mask == context.wanted ? context.reusable_grad : nullptr;  // else the gradient is passed on too
  Tensors computed = sums ? run_summed_if_possible(backward, std::move(arguments), context, reusable_grad)
                          : call_reusing(backward, std::move(arguments), reusable_grad);
  for (size_t k = 0, next = 0; k < results.size(); ++k) {
    if (grad_mask & mask_of(k)) results[k] = std::move(computed[next++]);
  }
  return results;
}

Tensors tangents_by_formula(const Tensors& tangents, const Context& context) {
  const auto [formula, inputs] = as_formula(context);
  return formula_tangents(*formula, inputs, tangents, context.outputs);
}

Tensors tangent_of_value(const Tensors& tangents, const Context& context) {
  if (!std::has_single_bit<unsigned>(context.wanted)) return tangents_by_formula(tangents, context);
  const RuleOp& op = op_of(context);
  const Tensor& tangent = tangents[std::countr_zero<unsigned>(context.wanted)];
  return op.rule.ops[context.wanted][op.scalars]->call(backward_arguments(tangent, context));
}

// With one operand, both modes take the same formula.
GRADOPS_HOT Tensors times_slope_at_output(const Tensors& directions, const Context& context) {
  const Rule& rule = op_of(context).rule;
  const Rule& of_output = rule.info.output_of ? rule : *find_rule(rule.info.slope_from_output);
  return call_reusing(*of_output.ops[rules::kBackwardX][kTensors], {directions[0], context.outputs[0]},
                      context.reusable_grad);
}

Tensors gradients_of_backward(const Tensors& grads, const Context& context) {
  const auto [formula, inputs] = as_formula(context);
  return formula_gradients(*formula, inputs, grads, context.wanted, context.reusable_grad);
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

Derivative derivative_of_backward(const rules::Info& info, GradMask grad_mask) {
  std::vector<const char*> all{"grad"};
  all.insert(all.end(), info.operands, info.operands + info.operand_count());
  return {{all.size(), all},
          gradients_of_backward,
          tangents_by_formula,
          std::bitset<rules::kMostOperands>(grad_mask).count()};
}

}  // namespace gradops::ops::pointwise
