#include "ops/node.h"

#include "ops/parameters.h"
#include "ops/second_order.h"

namespace gradops::ops {

NodePointer<Node> node_for(const Op& op, Arguments arguments) {
  edge_list edges(op.input_count());
  for (int k = 0; k < op.input_count(); ++k) {
    if (arguments[k].isTensor()) edges[k] = torch::autograd::impl::gradient_edge(arguments[k].toTensor());
  }
  return make_node<Node>(RuleBackward(op, arguments), std::move(edges));
}

int operands_read(const Node& node) {
  const rules::Info& info = node.backward.op().rule.info;
  int reads = rules::kNeither;
  for (int k = 0; k < info.operand_count(); ++k) reads |= node.should_compute_output(k) ? info.reads[k] : 0;
  return reads;
}

void save(Node& node, Arguments arguments, const Tensor& output, bool may_save_output) {
  const Op& op = node.backward.op();
  const rules::Info& info = op.rule.info;
  const bool forward = op.pass == rules::kForward;
  if (forward && info.output_of) return node.keep(0, output, /*is_output=*/true);
  // A half type's output is rounded too coarsely to give the slope, unless the op only selects.
  if (forward && may_save_output && info.slope_from_output && (info.selects || output.element_size() > 2)) {
    node.backward.use_output(find_rule(info.slope_from_output));
    return node.keep(0, output, /*is_output=*/true);
  }
  const int reads = forward ? operands_read(node) : ~0;
  for (int k = 0; k < op.input_count(); ++k) {
    if (reads >> k & 1 && arguments[k].isTensor()) node.keep(k, arguments[k].toTensor(), /*is_output=*/false);
  }
}

RuleBackward::RuleBackward(const Op& op, Arguments arguments) : op_(op) {
  for (const IValue& argument : arguments) others_.push_back(argument.isTensor() ? IValue() : argument);
}

Stack RuleBackward::constants() const {
  Stack all{op_.name, op_.overload, rule_of_output_ != nullptr};
  all.insert(all.end(), others_.begin(), others_.end());
  return all;
}

Stack RuleBackward::arguments_from(const Context& context, const Tensor& stand_in) const {
  Stack arguments(others_.begin(), others_.end());
  for (int k = 0; k < op_.input_count(); ++k) {
    if (arguments[k].isNone()) arguments[k] = context.saved[k].defined() ? context.saved[k] : stand_in;
  }
  return arguments;
}

variable_list RuleBackward::operator()(const variable_list& grads, const Context& context) const {
  variable_list results(op_.input_count());
  op_.pass == rules::kForward ? first_order(grads[0], context, results) : higher_order(grads, context, results);
  return results;
}

bool RuleBackward::passes_unchanged(int operand) const {
  return op_.rule.info.reads[operand] == rules::kNeither &&
         op_.rule.constant_slope(operand, read_parameters(op_, others_).data()) == 1;
}

void RuleBackward::first_order(const Tensor& grad, const Context& context, variable_list& results) const {
  int pass = 0;
  for (int k = 0; k < op_.input_count(); ++k) {
    if (!(context.wanted >> k & 1)) continue;
    if (passes_unchanged(k)) {
      results[k] = grad;
    } else {
      pass |= pass_for(k);
    }
  }
  if (pass == 0) return;
  const Op& backward = *(rule_of_output_ ? *rule_of_output_ : op_.rule).ops[pass][op_.form];
  Stack outputs = backward.call_backward(backward.pass, grad, arguments_from(context, grad));
  for (int k = 0; k < backward.output_count(); ++k) {
    results[backward.operand_of_output(k)] = std::move(outputs[k]).toTensor();
  }
}

void RuleBackward::higher_order(const variable_list& grads, const Context& context, variable_list& results) const {
  const Stack arguments = arguments_from(context, {});
  const SecondOrder second_order(op_, arguments);
  for (int input = 0; input < op_.input_count(); ++input) {
    if (!(context.wanted >> input & 1)) continue;
    Expression sum = 0;
    for (int k = 0; k < op_.output_count(); ++k) {
      if (!grads[k].defined()) continue;
      if (input > 0) {
        sum = sum + second_order.term(k, input - 1, grads[k]);
      } else {  // The op is linear in its gradient, also where that is zero.
        const Pass pass = pass_for(op_.operand_of_output(k));
        sum = sum + Expression(op_.call_backward(pass, grads[k], Arguments(arguments).slice(1))[0].toTensor());
      }
    }
    results[input] = (sum.is_zero() ? flat(Expression(arguments[input].toTensor())) : sum).tensor();
  }
}

}  // namespace gradops::ops
