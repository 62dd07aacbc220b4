#include "ops/pointwise/spellings.h"

#include "ops/autograd/function.h"
#include "ops/autograd/modes.h"
#include "ops/pointwise/derivatives.h"

namespace gradops::ops::pointwise {
namespace {

// A unary rule whose parameter comes before its operand.
void define_parameter_first(torch::Library& library, const std::string& name, const char* parameter) {
  const std::string rest = c10::str(parameter, ", Tensor x) -> Tensor");
  define_composite(library, name + "(" + rest,
                   [&op = kernel_op("_" + name)](Stack given) -> Stack { return {op.call({given[1], given[0]})[0]}; });
  define_composite(library, name + "_backward(Tensor grad, " + rest,
                   [&op = kernel_op("_" + name + "_backward")](Stack given) -> Stack {
                     return {op.call({given[0], given[2], given[1]})[0]};
                   });
}

Stack clip(Stack given) {
  const auto [rule, operands] = clip_between_tensors("gradops.clip", given[0], given[1], given[2]);
  return {rule_op(*rule).call(operands)[0]};
}

// Gives the gradients of x and of the bounds that are there.
Stack clip_backward(Stack given) {
  auto [rule, operands] = clip_between_tensors("gradops.clip_backward", given[1], given[2], given[3]);
  const RuleOp& backward = rule_op(*rule, (1 << operands.size()) - 1);
  operands.insert(operands.begin(), given[0]);
  const Tensors gradients = operand_gradients(backward, operands);
  return {std::vector(gradients.begin(), gradients.end())};
}

}  // namespace

Tensors operand_gradients(const RuleOp& backward, const Stack& arguments) {
  const auto shape_of = [&](size_t k) { return arguments[1 + k].toTensor().sym_sizes(); };
  int summed = 0;
  if (backward.scalars == kTensors && backward.can_run_directly(arguments)) {
    const Call call(backward, arguments);
    const c10::SymDimVector sizes = backward.lay_out(call)[0].sizes;
    for (size_t k = 0; k + 1 < backward.operands.size() && call.operand(0).sym_sizes() == c10::SymIntArrayRef(sizes);
         ++k)
      summed |= (call.operand(1 + k).numel() < call.operand(0).numel() && call.operand(0).scalar_type() == call.type)
                << k;
  }
  Tensors gradients =
      summed ? summed_gradients(rule_op(backward.rule), arguments, backward.grad_mask & ~summed, summed, shape_of)
             : backward.call(arguments);
  for (size_t k = 0; k < gradients.size(); ++k) {
    gradients[k] = like_operand(gradients[k], arguments[1 + backward.operand_of_output(k)].toTensor());
  }
  return gradients;
}

std::pair<const Rule*, Stack> clip_between_tensors(const char* title, const IValue& x, const IValue& low,
                                                   const IValue& high) {
  TORCH_CHECK_VALUE(!low.isNone() || !high.isNone(), title, ": min and max must not both be None");
  if (high.isNone()) return {find_rule("_clip_min"), {x, low}};
  if (low.isNone()) return {find_rule("_clip_max"), {x, high}};
  return {find_rule("_clip_between"), {x, low, high}};
}

void define_spellings(torch::Library& library) {
  define_parameter_first(library, "polygamma", "int n");
  define_parameter_first(library, "log_iv", "float v");
  const char* operands = "Tensor x, Tensor? min=None, Tensor? max=None)";
  for (const char* name : {"clip", "clamp"}) {
    define_composite(library, c10::str(name, ".Tensor(", operands, " -> Tensor"), clip);
    define_composite(library, c10::str(name, "_backward.Tensor(Tensor grad, ", operands, " -> Tensor[]"),
                     clip_backward);
  }
}

}  // namespace gradops::ops::pointwise
