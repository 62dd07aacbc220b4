#include "ops/pointwise/fused_op.h"

#include <ATen/OpMathType.h>
#include <ATen/ops/scalar_tensor.h>

#include "ops/autograd/define.h"
#include "ops/core/types.h"
#include "ops/pointwise/expression.h"
#include "ops/pointwise/planning.h"
#include "ops/pointwise/reuse.h"

namespace gradops::ops::pointwise {
namespace {

using kernels::pointwise::Program;

std::shared_ptr<const Formula> formula_in(Arguments arguments) {
  return Formula::parse(arguments.back().toStringRef());
}

Tensors fused_gradients(const Tensors& grads, const Context& c) {
  return formula_gradients(*formula_in(c.arguments), Arguments(c.arguments).slice(0, c.op.operands.size()), grads,
                           c.wanted, c.reusable_grad);
}

Tensors fused_tangents(const Tensors& tangents, const Context& c) {
  return formula_tangents(*formula_in(c.arguments), Arguments(c.arguments).slice(0, c.op.operands.size()), tangents,
                          c.outputs);
}

class FusedOp final : public ElementwiseOp {
 public:
  using ElementwiseOp::ElementwiseOp;

  Layouts lay_out(const Call& call) const override {
    const auto formula = formula_in(call.arguments);
    TORCH_CHECK_VALUE(
        formula->program && formula->inputs.size() == operands.size() && formula->outputs.size() == outputs.size(),
        title, ": the formula does not suit ", name);
    return ElementwiseOp::lay_out(call);
  }

  void run(const Call& call, Tensors& results) const override {
    const auto formula = formula_in(call.arguments);
    PointwisePlan plan;
    describe_tensors(plan, call.operands(), results, results[0].sizes(), results[0].strides());
    Stack copies;
    if (plan.dims > Program::kMostDims) {
      for (const IValue& x : call.operands()) {
        const Tensor& tensor = x.toTensor();
        copies.emplace_back(tensor.dim() == 0
                                ? tensor
                                : results[0].new_empty_strided(results[0].sizes(), results[0].strides()).copy_(tensor));
      }
      describe_tensors(plan, copies, results, results[0].sizes(), results[0].strides());
    }
    plan.program = &*formula->program;
    if (formula->needs_double) plan.precision = kernels::kDouble;
    launch(plan, call.device);
  }
};

const KernelOp* fused_ops[Program::kMostInputs + 1][Program::kMostOutputs + 1];

// A formula that no program holds, op by op. Halves stay in float32 between the steps.
Tensors run_step_by_step(const Formula& formula, const Stack& inputs) {
  const auto type = at::toOpMathType(promote(inputs));
  const auto device =
      std::ranges::max(inputs, {}, [](const IValue& x) { return !x.toTensor().is_cpu(); }).toTensor().device();
  std::map<const Symbol::Node*, Expression> values;
  for (size_t k = 0; k < inputs.size(); ++k) {
    values.emplace(formula.inputs[k].node(), Expression(inputs[k].toTensor().to(type)));
  }
  for (const Symbol& step : formula.steps) {
    const Symbol::Node& node = *step.node();
    std::vector<Expression> arguments;
    for (const Symbol& x : node.arguments) {
      const bool is_parameter = arguments.size() + node.rule->info.parameter_count() >= node.arguments.size();
      arguments.push_back(x.node() ? values.at(x.node())
                          : is_parameter
                              ? Expression(x.constant())
                              : Expression(at::scalar_tensor(x.constant(), at::TensorOptions(device).dtype(type))));
    }
    values.emplace(&node, Expression(Expression::apply(*node.rule, node.grad_mask, std::move(arguments)).tensor()));
  }
  Tensors results;
  for (const Symbol& output : formula.outputs) results.push_back(values.at(output.node()).tensor());
  return results;
}

// `type` is that of the call that is differentiated.
Tensors run_derived(const Formula::Derived& derived, const Tensors& directions, Arguments inputs, at::ScalarType type,
                    const Tensor* reusable_grad = nullptr) {
  Stack arguments;
  arguments.reserve(derived.sources.size() + 1);
  for (const size_t source : derived.sources) {
    arguments.push_back(source < Formula::kFirstInput ? IValue(directions[source])
                                                      : inputs[source - Formula::kFirstInput]);
    if (!arguments.back().isTensor())
      arguments.back() = at::scalar_tensor(arguments.back().toScalar(), at::toOpMathType(type));
  }
  const Formula& formula = *derived.formula;
  const KernelOp* op = formula.program ? fused_ops[formula.inputs.size()][formula.outputs.size()] : nullptr;
  if (!op) return run_step_by_step(formula, arguments);
  arguments.push_back(formula.text);
  // Only the last step, which gives an output, may overwrite an input.
  const Program& program = *formula.program;
  return call_reusing(*op, std::move(arguments), reusable_grad,
                      program.steps[program.step_count - 1].output - Program::kFirstOutput);
}

int bits_of_defined(const Tensors& tensors) {
  int bits = 0;
  for (size_t k = 0; k < tensors.size(); ++k) bits |= tensors[k].defined() << k;
  return bits;
}

}  // namespace

void define_fused_ops(torch::Library& library) {
  static constexpr const char* kNames[Program::kMostInputs] = {"a", "b", "c", "d", "e", "f", "g", "h"};
  for (size_t inputs = 1; inputs <= Program::kMostInputs; ++inputs) {
    for (size_t outputs = 1; outputs <= std::min<size_t>(inputs + 1, Program::kMostOutputs); ++outputs) {
      Op op{.name = c10::str("_fused_", inputs, "_to_", outputs),
            .outputs{outputs, {"result"}},
            .options = "str formula"};
      op.title = "gradops.higher_derivative";
      const std::vector<const char*> names(kNames, kNames + inputs);
      for (const char* name : names) op.operands.push_back({name});
      auto* fused = new FusedOp(std::move(op), {{inputs, names}, fused_gradients, fused_tangents, outputs});
      define_kernels(library, *fused, {at::Tag::pointwise});
      fused_ops[inputs][outputs] = fused;
    }
  }
}

Tensors formula_gradients(const Formula& formula, Arguments inputs, const Tensors& grads, int wanted,
                          const Tensor* reusable_grad) {
  const int given = bits_of_defined(grads);
  Tensors directions = grads, results(inputs.size());
  if ((wanted &= formula.read_by(given)) == 0) return results;
  Tensor& first = directions[std::countr_zero<unsigned>(given)];
  const at::ScalarType type = first.scalar_type();
  // A gradient that autograd will sum stays in float32, so that the sum is rounded once.
  for (size_t k = 0; k < inputs.size() && first.element_size() == 2; ++k) {
    if (wanted >> k & 1 && !equal(inputs[k].toTensor().sym_numel(), first.sym_numel())) first = first.to(at::kFloat);
  }
  Tensors computed = run_derived(formula.gradients(given, wanted), directions, inputs, type, reusable_grad);
  for (size_t k = 0, next = 0; k < results.size(); ++k) {
    if (wanted >> k & 1) results[k] = std::move(computed[next++]);
  }
  return results;
}

Tensors formula_tangents(const Formula& formula, Arguments inputs, const Tensors& tangents, const Tensors& outputs) {
  Tensors results =
      run_derived(formula.tangents(bits_of_defined(tangents)), tangents, inputs, outputs[0].scalar_type());
  for (Tensor& tangent : results) {  // an input that it does not read may be the largest
    if (tangent.dim() == outputs[0].dim() && equal(tangent.sym_numel(), outputs[0].sym_numel())) continue;
    tangent = tangent.expand_as(outputs[0]).to(outputs[0].device(), outputs[0].scalar_type(), false, /*copy=*/true);
  }
  return results;
}

}  // namespace gradops::ops::pointwise
