#include "ops/pointwise/rule_op.h"

#include <span>

#include "ops/core/types.h"
#include "ops/pointwise/derivatives.h"
#include "ops/pointwise/parameters.h"

namespace gradops::ops::pointwise {
namespace {

using kernels::pointwise::Input, kernels::pointwise::PointwisePlan;

// With several operands, the public backward op sums over broadcast dimensions, so these passes are private ops. They
// cannot be overloads of one name: torch's JIT tells overloads apart by their arguments alone.
std::string name_of_pass(const rules::Info& info, Pass pass) {
  const std::string name = info.name;
  if (pass == rules::kForward) return name;
  if (info.operand_count() == 1) return name + "_backward";
  return c10::str(name[0] == '_' ? "" : "_", name, "_backward_", pass & 1 ? "x" : "", pass & 2 ? "y" : "",
                  pass & 4 ? "z" : "");
}

Op describe_pass(const Rule& rule, Pass pass, Form form) {
  constexpr const char* kOverloads[] = {"", "Scalar_Tensor", "Tensor_Scalar"};
  const rules::Info& info = rule.info;
  Op op{name_of_pass(info, pass), kOverloads[form]};
  op.title = c10::str("gradops.", info.name + (info.name[0] == '_'), pass == rules::kForward ? "" : "_backward");
  op.options = parameter_schema(info);
  if (pass == rules::kForward) {
    op.outputs.push_back({"result"});
    op.autocast = info.autocast;
    op.keeps_integers = rule.has_integer;
    if (info.complex) op.for_complex = c10::str("aten::", info.name);
  } else {
    op.operands.push_back({"grad"});
    op.is_linear_in_first = true;
  }
  for (int k = 0; k < info.operand_count(); ++k) {
    op.operands.push_back({.name = info.operands[k], .is_python_number = is_number(form, k)});
    if (pass & pass_for(k)) op.outputs.push_back({"gradient"});
  }
  return op;
}

void describe_number(Input& input, const c10::Scalar& number) {
  input.data = nullptr;
  input.real = number.toDouble();
  input.integer = number.isIntegral(true) && number.type() != at::kUInt64 ? number.toLong() : 0;
  input.type = kernels::Type::kFloat64;
}

// Fills in a plan's dimensions and inputs. On a GPU, a CPU scalar becomes a number.
void describe_inputs(PointwisePlan& plan, Arguments inputs, const Tensor& output) {
  const Tensor* tensors[rules::kMostInputs] = {};
  plan.input_count = static_cast<int>(inputs.size());
  for (int k = 0; k < plan.input_count; ++k) {
    Input& input = plan.inputs[k];
    if (!inputs[k].isTensor()) {
      describe_number(input, inputs[k].toScalar());
    } else if (const Tensor& tensor = inputs[k].toTensor(); tensor.device() != output.device()) {
      describe_number(input, tensor.item());
    } else {
      tensors[k] = &tensor;
      input.data = static_cast<const char*>(tensor.const_data_ptr());
      input.type = *kernel_type(tensor.scalar_type());
      input.real = input.integer = 0;
    }
    input.dense = tensors[k] != nullptr;
    input.constant = true;
  }
  const auto is_like_output = [&](const Tensor* x) {
    return !x || (x->is_contiguous() && x->numel() == output.numel());
  };
  if (output.is_contiguous() && std::ranges::all_of(tensors, is_like_output)) {  // the usual case, and the cheapest
    plan.dims = 1;
    plan.count = plan.sizes[0] = output.numel();
    for (Input& input : std::span(plan.inputs, plan.input_count)) {
      input.constant = !input.dense;
      input.strides[0] = input.dense ? size_of(input.type) : 0;
    }
    return;
  }
  auto merged = merge<rules::kMostInputs>(order_in_memory(output), output.sizes(), [&](size_t k, int64_t dim) {
    return tensors[k] ? broadcast_stride(*tensors[k], dim - (output.dim() - tensors[k]->dim())) : 0;
  });
  if (merged.empty()) merged.emplace_back();
  TORCH_INTERNAL_ASSERT(merged.size() <= kernels::pointwise::kMostDims);
  plan.count = 1;
  plan.dims = 0;
  for (const auto& [size, strides] : merged) {
    for (int k = 0; k < plan.input_count; ++k) {
      Input& input = plan.inputs[k];
      input.strides[plan.dims] = strides[k] * size_of(input.type);
      input.dense &= strides[k] == plan.count || size == 1;
      input.constant &= strides[k] == 0;
    }
    plan.sizes[plan.dims++] = size;
    plan.count *= size;
  }
}

// Only on the CPU: a GPU would have to synchronise, and gives 0 instead.
GRADOPS_RARE void check_divisor(const Call& call) {
  const IValue& y = call.arguments[1];
  const bool has_zero = y.isTensor() ? !y.toTensor().all().item().toBool() : y.toScalar().equal(0);
  TORCH_CHECK(!has_zero, call.op.title, ": ZeroDivisionError: ", call.op.operands[1].name, " has an integer zero");
}

}  // namespace

const Rule* Rule::shortcut_for(const IValue& y) const {
  const bool known = shortcut && (y.isDouble() || y.isInt());
  const char* name = known ? shortcut(y.toScalar().toDouble()) : nullptr;
  return name ? find_rule(name) : nullptr;
}

RuleOp::RuleOp(const Rule& rule, Pass pass, Form form)
    : KernelOp(describe_pass(rule, pass, form),
               pass == rules::kForward ? derivative_of_value(rule.info) : derivative_of_backward(rule.info, pass)),
      rule(rule),
      pass(pass),
      form(form) {
  if (is_backward() || !rule.info.slope_from_output) return;
  from_output_ = derivative_from_output();
  from_output_.find_slots(*this);
}

int RuleOp::operand_of_output(size_t output) const {
  int operand = 0;
  while (!(pass & pass_for(operand)) || output-- > 0) ++operand;
  return operand;
}

c10::SymDimVector RuleOp::frame_of(size_t operand, Arguments arguments) const {
  return c10::SymDimVector(arguments[operand].toTensor().sym_sizes());
}

GRADOPS_HOT KernelOp::Layouts RuleOp::lay_out(const Call& call) const {
  read_parameters(*this, call.arguments);
  Layouts layouts(1);
  if (const Tensor* plain = common_plain_tensor(call.operands())) {  // the usual case, and the cheapest
    layouts[0].sizes.append(plain->sizes().begin(), plain->sizes().end());
    layouts[0].strides.append(plain->strides().begin(), plain->strides().end());
  } else {
    layouts[0] = Layout::elementwise(broadcast(call), call.operands());
  }
  return layouts;
}

GRADOPS_HOT void RuleOp::run(const Call& call, Tensors& results) const {
  if (rule.needs_nonzero_integer_y && !at::isFloatingType(call.type) && call.device.is_cpu()) check_divisor(call);
  const Rule* shortcut = form == kNumberY ? rule.shortcut_for(call.operands().back()) : nullptr;
  const Rule& with_kernel = shortcut ? *shortcut : !is_backward() && rule.info.output_of ? *rule.output_of : rule;
  PointwisePlan plan;
  plan.kernel = {with_kernel.family, with_kernel.index, pass};
  plan.output_count = static_cast<int>(results.size());
  plan.output_type = *kernel_type(call.type);
  // First, so that a copy-on-write tensor that is overwritten has its own memory before any is read.
  for (int k = 0; k < plan.output_count; ++k) plan.outputs[k] = static_cast<char*>(results[k].mutable_data_ptr());
  describe_inputs(plan, call.operands().slice(0, operands.size() - (shortcut != nullptr)), results[0]);
  plan.scatters = !results[0].is_non_overlapping_and_dense();
  std::ranges::copy(read_parameters(*this, call.arguments), plan.parameters);
  launch(plan, call.device);
}

// A half type's output is rounded too coarsely to give the slope, unless the op only selects.
const Derivative& RuleOp::derivative_for(const Tensor& output) const {
  return from_output_.backward && (rule.info.selects || output.element_size() > 2) ? from_output_ : derivative;
}

}  // namespace gradops::ops::pointwise
