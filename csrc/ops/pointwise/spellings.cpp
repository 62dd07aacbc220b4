#include "ops/pointwise/spellings.h"

#include "ops/autograd/function.h"
#include "ops/pointwise/summed.h"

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
  return {rule->ops[rules::kForward][kTensors]->call(operands)[0]};
}

// Gives the gradients of x and of the bounds that are there.
Stack clip_backward(Stack given) {
  auto [rule, operands] = clip_between_tensors("gradops.clip_backward", given[1], given[2], given[3]);
  const RuleOp& backward = *rule->ops[(1 << operands.size()) - 1][kTensors];
  operands.insert(operands.begin(), given[0]);
  const Tensors gradients = operand_gradients(backward, operands);
  return {std::vector(gradients.begin(), gradients.end())};
}

}  // namespace

Tensors operand_gradients(const RuleOp& backward, const Stack& arguments) {
  c10::SmallVector<c10::IntArrayRef, 4> shapes;
  for (size_t k = 0; k < backward.outputs.size() && can_sum(backward, arguments); ++k) {
    shapes.push_back(arguments[1 + backward.operand_of_output(k)].toTensor().sizes());
  }
  Tensors gradients = shapes.empty() ? backward.call(arguments) : summed_gradients(backward, arguments, shapes);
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
