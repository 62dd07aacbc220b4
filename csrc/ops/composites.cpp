#include "ops/composites.h"

#include "ops/checks.h"

namespace gradops::ops {
namespace {

const Op& op_of(const char* rule, Pass pass) { return *find_rule(rule).ops[pass][kTensors]; }

Stack polygamma(Stack arguments) { return op_of("_polygamma", rules::kForward).call({arguments[1], arguments[0]}); }

Stack polygamma_backward(Stack arguments) {
  return op_of("_polygamma", rules::kBackwardX).call({arguments[0], arguments[2], arguments[1]});
}

// x, min, max
Stack clip_between_tensors(Stack arguments) {
  TORCH_CHECK_VALUE(!arguments[1].isNone() || !arguments[2].isNone(),
                    "gradops.clip: min and max must not both be None");
  IValue x = arguments[0];
  if (!arguments[1].isNone()) x = op_of("_clip_min", rules::kForward).call({x, arguments[1]})[0];
  if (!arguments[2].isNone()) x = op_of("_clip_max", rules::kForward).call({x, arguments[2]})[0];
  return {x};
}

// grad, x, min, max. Gives the gradients of x and of the bounds that are there.
Stack clip_between_tensors_backward(Stack arguments) {
  const IValue &x = arguments[1], &low = arguments[2], &high = arguments[3];
  TORCH_CHECK_VALUE(!low.isNone() || !high.isNone(), "gradops.clip_backward: min and max must not both be None");
  std::vector<Tensor> gradients{arguments[0].toTensor()};
  const auto through = [&](const char* rule, const IValue& input, const IValue& bound) {
    const Stack both = operand_gradients(op_of(rule, rules::kBackwardXY), {gradients[0], input, bound});
    gradients[0] = both[0].toTensor();
    gradients.insert(gradients.begin() + 1, both[1].toTensor());
  };
  if (!high.isNone()) through("_clip_max", low.isNone() ? x : clip_between_tensors({x, low, {}})[0], high);
  if (!low.isNone()) through("_clip_min", x, low);
  return {gradients};
}

}  // namespace

Tensor like_operand(const Tensor& gradient, const Tensor& operand) {
  Tensor summed = gradient.sum_to_size_symint(operand.sym_sizes());
  if (summed.device() != operand.device() && !summed.is_meta()) summed = summed.to(operand.device());  // a CPU scalar
  return operand.is_floating_point() ? summed.to(operand.scalar_type()) : summed;
}

Stack operand_gradients(const Op& backward, Stack arguments) {
  Stack gradients = backward.call(arguments);
  for (int k = 0; k < backward.output_count(); ++k) {
    gradients[k] = like_operand(gradients[k].toTensor(), arguments[1 + backward.operand_of_output(k)].toTensor());
  }
  return gradients;
}

void add_with_backward(std::vector<Composite>& composites, const char* home, const std::string& name,
                       const std::vector<const char*>& tensors, const char* options, size_t outputs,
                       std::function<Stack(Stack)> forward, std::function<Stack(Stack)> backward) {
  std::string arguments;
  for (const char* tensor : tensors) arguments += std::string(arguments.empty() ? "" : ", ") + "Tensor " + tensor;
  arguments += options;
  const auto returns = [](size_t count) { return count == 1 ? ") -> Tensor" : ") -> (Tensor, Tensor)"; };
  composites.push_back({name, "(" + arguments + returns(outputs), std::move(forward)});
  const auto on_one_device = [=](Stack given) {
    if (!given[0].toTensor().defined()) return backward(std::move(given));  // which raises
    const auto title = [&] { return home + name + "_backward"; };
    const auto name_of = [&](int k) { return k == 0 ? "grad" : tensors[k - 1]; };
    const c10::Device device = common_device({title, name_of}, Arguments(given).slice(0, 1 + tensors.size()));
    if (given[0].toTensor().device() != device) given[0] = given[0].toTensor().to(device);  // a CPU scalar
    return backward(std::move(given));
  };
  composites.push_back({name + "_backward", "(Tensor grad, " + arguments + returns(tensors.size()), on_one_device});
}

std::vector<Composite> special_composites() {
  std::vector<Composite> composites{
      {"polygamma", "(int n, Tensor x) -> Tensor", polygamma},
      {"polygamma_backward", "(Tensor grad, int n, Tensor x) -> Tensor", polygamma_backward}};
  const std::string operands = "Tensor x, Tensor? min=None, Tensor? max=None)";
  for (const std::string name : {"clip", "clamp"}) {
    composites.push_back({name + ".Tensor", "(" + operands + " -> Tensor", clip_between_tensors});
    composites.push_back(
        {name + "_backward.Tensor", "(Tensor grad, " + operands + " -> Tensor[]", clip_between_tensors_backward});
  }
  return composites;
}

}  // namespace gradops::ops
