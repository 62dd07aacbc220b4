#include "ops/pointwise/derivatives.h"

#include <ATen/OpMathType.h>
#include <ATen/ops/scalar_tensor.h>

#include "ops/autograd/modes.h"
#include "ops/core/types.h"
#include "ops/pointwise/cache.h"
#include "ops/pointwise/graph_derivatives.h"
#include "ops/pointwise/live.h"
#include "ops/pointwise/parameters.h"

namespace gradops::ops::pointwise {
namespace {

const RuleOp& op_of(const Context& context) { return static_cast<const RuleOp&>(context.op); }

// The arguments of a backward op of the context's rule. `grad` also stands in for the tensors that were not saved, and
// are not read.
Stack backward_arguments(const Tensor& grad, const Context& context) {
  Stack stack;
  stack.reserve(1 + context.arguments.size());
  stack.emplace_back(grad);
  for (const IValue& x : context.arguments) stack.push_back(x.isTensor() && !x.toTensor().defined() ? stack[0] : x);
  return stack;
}

Tensors call_reusing(const RuleOp& op, Stack arguments, const Tensor* reusable_grad) {
  return reusable_grad && op.can_run_directly(arguments) ? op.run_directly(arguments, reusable_grad)
                                                         : op.call(std::move(arguments));
}

// A call of a rule's op, as a call of a graph.
struct GraphCall {
  GraphCall(const RuleOp& rule_op, Arguments arguments) {
    const Arguments operands = arguments.slice(0, rule_op.operands.size());
    const Rule* shortcut = rule_op.shortcut_for(arguments);
    inputs.assign(operands.begin(), operands.end() - (shortcut != nullptr));
    Words key{uintptr_t(&rule_op), uintptr_t(shortcut)};
    for (IValue& x : inputs) {
      if (x.isSymInt() || x.isSymFloat() || x.isSymBool())  // a float[] would fix its value
        x = at::scalar_tensor(x.toScalar(), at::toOpMathType(output_type(rule_op, arguments)));
      key.push_back(x.isTensor());
    }
    auto parameters = read_parameters(rule_op, arguments);
    for (size_t k = 0; k < arguments.size() - operands.size(); ++k) {
      const IValue& given = arguments[operands.size() + k];
      if (given.isScalar()) parameters[k] = given.toScalar().toDouble();  // fixes a symbolic one
      key.push_back(std::bit_cast<uint64_t>(parameters[k]));
    }
    thread_local CacheByWords<GraphOp> graphs;
    op = graphs.find(key, [&] {
      std::vector<bool> is_number;
      for (const IValue& x : inputs) is_number.push_back(!x.isTensor());
      std::vector<std::optional<double>> constants(inputs.size());
      constants.insert(constants.end(), parameters.begin(), parameters.begin() + (arguments.size() - operands.size()));
      return GraphOp::of(graph_of_kernel(shortcut ? *shortcut : rule_op.rule, rule_op.grad_mask, is_number, constants));
    });
  }

  GraphOp::Pointer op;
  c10::SmallVector<IValue, 4> inputs;
};

// A compiler fuses autograd's own sum.
bool is_summed(size_t operand, const Tensor& grad, const Context& context) {
  if (!context.shape_of || context.op.operands.size() == 1 || op_of(context).scalars != kTensors) return false;
  const std::optional<c10::IntArrayRef> shape = c10::asIntArrayRefSlowOpt(context.shape_of(operand));
  return shape && !is_wrapped(grad) && c10::multiply_integers(*shape) < grad.numel() && !is_compiling();
}

GRADOPS_RARE Tensors gradients_with_liveness(const Tensor& grad, const Context& context) {
  const Stack arguments = backward_arguments(grad, context);
  const GraphCall call(op_of(context), Arguments(arguments).slice(1));
  const auto shape_of = [&](size_t k) { return is_summed(k, grad, context) ? context.shape_of(k) : grad.sym_sizes(); };
  return graph_gradients(*call.op, call.inputs, {grad}, context.wanted, context.reusable_grad, shape_of,
                         context.liveness);
}

GRADOPS_RARE Tensors call_with_liveness(const RuleOp& op, const Stack& arguments, const Context& context) {
  const GraphCall call(op, arguments);
  return run_with_liveness(*call.op, Stack(call.inputs.begin(), call.inputs.end()), *context.liveness,
                           context.reusable_grad);
}

// Its gradient is then a quotient too, and so has no rounding error of a reciprocal.
bool divides_by_number(const RuleOp& op, const Tensor& grad, const Context& context) {
  static const RuleOp& divide = rule_op(graph::rule_named("div"), rules::kForward, kScalarY);
  const IValue& y = context.arguments.back();
  return &op == &divide && grad.is_cpu() && !is_compiling() && (y.isDouble() || y.isInt()) &&
         std::isnormal(static_cast<float>(y.toScalar().toDouble()));
}

GRADOPS_HOT Tensors gradients_of_value(const Tensors& grads, const Context& context) {
  if (context.liveness) return gradients_with_liveness(grads[0], context);
  const RuleOp& op = op_of(context);
  if (divides_by_number(op, grads[0], context))
    return call_reusing(op, {grads[0], context.arguments[1]}, context.reusable_grad);
  Tensors results(op.operands.size());
  int whole = 0, summed = 0;
  for (size_t k = 0; k < results.size(); ++k) {
    if (!context.wants(k)) continue;
    const bool is_identity = op.rule.info.reads[k] == rules::kNeither &&
                             op.rule.constant_slope(k, read_parameters(op, context.arguments).data()) == 1;
    // The derivative of autograd's own sum is only a view.
    if (is_summed(k, grads[0], context) && (!is_identity || is_final_backward({grads[0]}))) {
      summed |= mask_of(k);
    } else if (is_identity) {
      results[k] = grads[0];
    } else {
      whole |= mask_of(k);
    }
  }
  if ((whole | summed) == 0) return results;
  const int mask = whole | summed;
  Stack arguments = backward_arguments(grads[0], context);
  const Tensor* reusable_grad =
      int(context.wanted.low()) == mask ? context.reusable_grad : nullptr;  // else it is passed on too
  Tensors computed = summed ? summed_gradients(op, arguments, whole, summed, context.shape_of, reusable_grad)
                            : call_reusing(rule_op(op.rule, mask, op.scalars), std::move(arguments), reusable_grad);
  for (size_t k = 0, next = 0; k < results.size(); ++k) {
    if (mask & mask_of(k)) results[k] = std::move(computed[next++]);
  }
  return results;
}

Tensors tangents_by_graph(const Tensors& tangents, const Context& context) {
  const GraphCall call(op_of(context), context.arguments);
  return graph_tangents(*call.op, call.inputs, tangents);
}

Tensors tangent_of_value(const Tensors& tangents, const Context& context) {
  const uint64_t mask = context.wanted.low();
  if (!std::has_single_bit(mask)) return tangents_by_graph(tangents, context);
  const RuleOp& op = op_of(context);
  if (!context.liveness && divides_by_number(op, tangents[0], context))
    return op.call({tangents[0], context.arguments[1]});
  const RuleOp& backward = rule_op(op.rule, mask, op.scalars);
  Stack arguments = backward_arguments(tangents[std::countr_zero(mask)], context);
  return context.liveness ? call_with_liveness(backward, arguments, context) : backward.call(std::move(arguments));
}

// With one operand, both modes take the same formula.
GRADOPS_HOT Tensors times_slope_at_output(const Tensors& directions, const Context& context) {
  const Rule& rule = op_of(context).rule;
  const Rule& of_output = rule.info.output_of ? rule : *find_rule(rule.info.slope_from_output);
  const RuleOp& backward = rule_op(of_output, rules::kBackwardX);
  if (context.liveness) return call_with_liveness(backward, {directions[0], context.outputs[0]}, context);
  return call_reusing(backward, {directions[0], context.outputs[0]}, context.reusable_grad);
}

Tensors gradients_of_backward(const Tensors& grads, const Context& context) {
  const GraphCall call(op_of(context), context.arguments);
  return graph_gradients(*call.op, call.inputs, grads, context.wanted, context.reusable_grad);
}

}  // namespace

GRADOPS_RARE Tensors summed_gradients(const RuleOp& op, const Stack& arguments, int whole, int summed,
                                      decltype(Context::shape_of) shape_of, const Tensor* reusable_grad) {
  // The half kernels cannot sum, and a whole gradient must have their bits whatever else is wanted.
  const Tensor& grad = arguments[0].toTensor();
  const int apart = grad.element_size() == 2 ? whole : 0;
  const GraphCall call(op, Arguments(arguments).slice(1));
  const Tensors by_operand = graph_gradients(*call.op, call.inputs, {grad}, (whole | summed) & ~apart,
                                             apart ? nullptr : reusable_grad, shape_of);
  const Tensors others = apart ? call_reusing(rule_op(op.rule, apart), arguments, reusable_grad) : Tensors();
  Tensors results;
  for (size_t k = 0, next = 0; k < by_operand.size(); ++k) {
    if ((whole | summed) & mask_of(k)) results.push_back(apart & mask_of(k) ? others[next++] : by_operand[k]);
  }
  return results;
}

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
  return {.backward = gradients_of_backward,
          .tangents = tangents_by_graph,
          .outputs = size_t(std::popcount<unsigned>(grad_mask)),
          .reads_all = size_t(1 + info.operand_count())};
}

}  // namespace gradops::ops::pointwise
