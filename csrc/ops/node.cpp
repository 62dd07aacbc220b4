#include "ops/node.h"

#include "ops/parameters.h"
#include "ops/second_order.h"

namespace gradops::ops {

using torch::autograd::variable_list;

torch::autograd::edge_list edges_of(const Op& op, Arguments arguments) {
  torch::autograd::edge_list edges(op.input_count());
  for (int k = 0; k < op.input_count(); ++k) {
    if (arguments[k].isTensor()) edges[k] = torch::autograd::impl::gradient_edge(arguments[k].toTensor());
  }
  return edges;
}

Node::Node(const Op& op, Arguments arguments, torch::autograd::edge_list&& edges)
    : torch::autograd::Node(std::move(edges)), op_(op) {
  for (const IValue& argument : arguments) others_.push_back(argument.isTensor() ? IValue() : argument);
}

int Node::operands_read() const {
  const rules::Info& info = op_.rule.info;
  int reads = rules::kNeither;
  for (int k = 0; k < info.operand_count(); ++k) reads |= should_compute_output(k) ? info.reads[k] : 0;
  return reads;
}

void Node::save(Arguments arguments, const Tensor& output, bool may_save_output) {
  const rules::Info& info = op_.rule.info;
  const bool forward = op_.pass == rules::kForward;
  // A half type's output is rounded too coarsely to give the slope, unless the op only selects.
  if (forward && may_save_output && info.slope_from_output && (info.selects || output.element_size() > 2)) {
    rule_of_output_ = &find_rule(info.slope_from_output);
    saved_[0].emplace(output, /*is_output=*/true);
    return;
  }
  const int reads = forward ? operands_read() : ~0;
  for (int k = 0; k < op_.input_count(); ++k) {
    if (reads >> k & 1 && arguments[k].isTensor()) saved_[k].emplace(arguments[k].toTensor(), /*is_output=*/false);
  }
}

std::string Node::name() const { return node_name(op_.title()); }

void Node::release_variables() {
  const std::lock_guard lock(mutex_);
  for (auto& saved : saved_) {
    if (saved) saved->reset_data();
  }
}

Stack Node::unpack(const Tensor& stand_in) {
  const std::lock_guard lock(mutex_);
  Stack arguments(others_.begin(), others_.end());
  for (int k = 0; k < op_.input_count(); ++k) {
    if (arguments[k].isNone()) arguments[k] = saved_[k] ? saved_[k]->unpack(getptr()) : stand_in;
  }
  return arguments;
}

// Autograd itself sums each result over the dimensions that were broadcast, and casts it to its input's type.
variable_list Node::apply(variable_list&& grads) {
  variable_list results(op_.input_count());
  if (op_.pass != rules::kForward) {
    higher_order(grads, results);
  } else if (grads[0].defined()) {
    first_order(grads[0], results);
  }
  return results;
}

bool Node::passes_unchanged(int operand) const {
  return op_.rule.info.reads[operand] == rules::kNeither &&
         op_.rule.constant_slope(operand, read_parameters(op_, others_).data()) == 1;
}

void Node::first_order(const Tensor& grad, variable_list& results) {
  int pass = 0;
  for (int k = 0; k < op_.input_count(); ++k) {
    if (!task_should_compute_output(k)) continue;
    if (passes_unchanged(k)) {
      results[k] = grad;
    } else {
      pass |= pass_for(k);
    }
  }
  if (pass == 0) return;
  const Op& backward = *(rule_of_output_ ? *rule_of_output_ : op_.rule).ops[pass][op_.form];
  Stack outputs = backward.call_backward(backward.pass, grad, unpack(grad));
  for (int k = 0; k < backward.output_count(); ++k) {
    results[backward.operand_of_output(k)] = std::move(outputs[k]).toTensor();
  }
}

void Node::higher_order(const variable_list& grads, variable_list& results) {
  if (std::none_of(grads.begin(), grads.end(), [](const Tensor& grad) { return grad.defined(); })) return;
  const Stack arguments = unpack({});
  const SecondOrder second_order(op_, arguments);
  for (int input = 0; input < op_.input_count(); ++input) {
    if (!task_should_compute_output(input)) continue;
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
