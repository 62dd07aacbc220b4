#include "ops/pointwise/rule_op.h"

#include "ops/core/types.h"
#include "ops/pointwise/derivatives.h"
#include "ops/pointwise/parameters.h"
#include "ops/pointwise/planning.h"

namespace gradops::ops::pointwise {
namespace {

// With several operands, the public backward op sums over broadcast dimensions, so these are private ops. They
// cannot be overloads of one name: torch's JIT tells overloads apart by their arguments alone.
std::string name_of_op(const rules::Info& info, GradMask grad_mask) {
  const std::string name = info.name;
  if (grad_mask == rules::kForward) return name;
  if (info.operand_count() == 1) return name + "_backward";
  return c10::str(name[0] == '_' ? "" : "_", name, "_backward_", grad_mask & 1 ? "x" : "", grad_mask & 2 ? "y" : "",
                  grad_mask & 4 ? "z" : "");
}

Op describe_op(const Rule& rule, GradMask grad_mask, ScalarOverload scalars) {
  constexpr const char* kOverloads[] = {"", "Scalar_Tensor", "Tensor_Scalar"};
  const rules::Info& info = rule.info;
  Op op{name_of_op(info, grad_mask), kOverloads[scalars]};
  op.title = c10::str("gradops.", info.name + (info.name[0] == '_'), grad_mask == rules::kForward ? "" : "_backward");
  op.options = parameter_schema(info);
  if (grad_mask == rules::kForward) {
    op.outputs.push_back({"result"});
    op.autocast = info.autocast;
    op.keeps_integers = rule.has_integer;
    if (info.complex) op.for_complex = c10::str("aten::", info.name);
  } else {
    op.operands.push_back({"grad"});
    op.is_linear_in_first = true;
  }
  if (info.real_result) op.for_complex = "gradops::_complex_" + op.name;
  for (int k = 0; k < info.operand_count(); ++k) {
    op.operands.push_back({.name = info.operands[k], .is_python_number = is_number(scalars, k)});
    if (grad_mask & mask_of(k)) op.outputs.push_back({"gradient"});
  }
  return op;
}

// Only on the CPU: a GPU would have to synchronise, and gives 0 instead.
GRADOPS_RARE void check_divisor(const Call& call) {
  const IValue& y = call.arguments[1];
  const bool has_zero = y.isTensor() ? !y.toTensor().all().item().toBool() : y.toScalar().equal(0);
  TORCH_CHECK(!has_zero, call.op.title, ": ZeroDivisionError: ", call.op.operands[1].name, " has an integer zero");
}

}  // namespace

RuleOp::RuleOp(const Rule& rule, GradMask grad_mask, ScalarOverload scalars)
    : ElementwiseOp(describe_op(rule, grad_mask, scalars), grad_mask == rules::kForward
                                                               ? derivative_of_value(rule.info)
                                                               : derivative_of_backward(rule.info, grad_mask)),
      rule(rule),
      grad_mask(grad_mask),
      scalars(scalars) {
  if (is_backward() || !rule.info.slope_from_output) return;
  from_output_ = derivative_from_output();
  from_output_.find_slots(*this);
}

int RuleOp::operand_of_output(size_t output) const {
  int operand = 0;
  while (!(grad_mask & mask_of(operand)) || output-- > 0) ++operand;
  return operand;
}

GRADOPS_HOT KernelOp::Layouts RuleOp::lay_out(const Call& call) const {
  read_parameters(*this, call.arguments);
  return ElementwiseOp::lay_out(call);
}

const Rule* RuleOp::shortcut_for(Arguments arguments) const {
  const IValue& y = arguments[operands.size() - 1];
  return scalars == kScalarY && (y.isDouble() || y.isInt()) ? rule.shortcut_for(y.toScalar().toDouble()) : nullptr;
}

GRADOPS_HOT void RuleOp::run(const Call& call, Tensors& results) const {
  if (rule.needs_nonzero_integer_y && !at::isFloatingType(call.type) && call.device.is_cpu()) check_divisor(call);
  const Rule* shortcut = shortcut_for(call.arguments);
  const Rule& with_kernel = shortcut ? *shortcut : !is_backward() && rule.info.output_of ? *rule.output_of : rule;
  const Arguments inputs = call.operands().slice(0, operands.size() - (shortcut != nullptr));
  PointwisePlan plan;
  describe_tensors(plan, inputs, results, results[0].sizes(), results[0].strides());
  plan.kernel = with_kernel.kernel(grad_mask);
  std::ranges::copy(read_parameters(*this, call.arguments), plan.parameters);
  if (rule.needs_double(plan.parameters)) {
    plan.precision = kernels::kDouble;
  } else if (suits_half_kernel(plan, with_kernel, inputs)) {
    plan.precision = kernels::kHalf;
  }
  launch(plan, call.device);
}

// A half type's output is rounded too coarsely to give the slope, unless the op only selects.
const Derivative& RuleOp::derivative_for(const Tensor& output) const {
  return from_output_.backward && (rule.info.selects || output.element_size() > 2) ? from_output_ : derivative;
}

graph::Graph graph_of_kernel(const Rule& rule, GradMask grad_mask, const std::vector<bool>& is_number,
                             c10::ArrayRef<std::optional<double>> constants) {
  graph::Builder builder(is_number);
  graph::Node node{.kind = graph::Node::kRule, .rule = &rule};
  for (const auto& x : constants) node.arguments.push_back(x ? builder.constant(*x) : node.arguments.size());
  std::vector<graph::Output> outputs;
  for (const int mask : {0, 1, 2, 4}) {
    node.grad_mask = GradMask{mask};
    if (grad_mask & mask || grad_mask == mask) outputs.push_back({builder.add(node)});
  }
  return builder.finish(std::move(outputs));
}

}  // namespace gradops::ops::pointwise
