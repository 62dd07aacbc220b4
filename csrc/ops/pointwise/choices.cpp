// The public ops that choose between their operands. Their rules are in rules/logic.h. Unlike other ops they keep
// integers and complex numbers, as torch's do, and those go to torch.
#include <ATen/ops/scalar_tensor.h>

#include "ops/autograd/function.h"
#include "ops/pointwise/rule_op.h"

namespace gradops::ops::pointwise::choices {

// A call of a rule, whose last two operands are the choices.
struct Choice {
  const char* rule;
  Stack operands;
  std::vector<size_t> differentiable;  // the operands that the caller gave as tensors of numbers
};

struct PublicChoice {
  Choice checked(const Op& op, Arguments arguments) const {
    const Call call(op, arguments);
    call.broadcast([&](size_t k) { return c10::SymDimVector(call.operand(k).sym_sizes()); });
    return prepare(arguments);
  }

  Stack forward(Stack arguments) const {
    const auto is_float = [](const IValue& x) {
      return x.isTensor() && x.toTensor().defined() && x.toTensor().is_floating_point();
    };
    const auto is_complex = [](const IValue& x) {
      return x.isTensor() && x.toTensor().defined() && x.toTensor().is_complex();
    };
    if (std::ranges::none_of(arguments, is_float) || std::ranges::any_of(arguments, is_complex))
      return in_torch.callBoxed(arguments), arguments;
    Choice choice = checked(op, arguments);
    const Tensor result = rule_op(rule_named(choice.rule)).call(std::move(choice.operands))[0];
    return {op.options.empty() ? result : result.contiguous()};  // as torch's masked_fill is
  }

  Stack backward(Stack arguments) const {
    const Choice choice = checked(within_backward, Arguments(arguments).slice(1));
    const Tensor& grad = arguments[0].toTensor();
    check_storage(within_backward, "grad", grad);
    int wanted = 0;
    for (const size_t k : choice.differentiable) wanted |= 1 << k;
    const Tensors all = KernelCall{rule_op(rule_named(choice.rule)), choice.operands}.gradients(
        Call(within_backward, Arguments(arguments).slice(1)), {grad}, wanted);
    std::vector<Tensor> results;
    for (const size_t k : choice.differentiable) results.push_back(like_operand(all[k], choice.operands[k].toTensor()));
    return {results};
  }

  Choice (*prepare)(Arguments);
  c10::OperatorHandle in_torch;
  Op op, within_backward;
};

void define_choice(torch::Library& library, Op op, const char* overload_in_torch, Choice (*prepare)(Arguments)) {
  op.outputs = {{"result"}}, op.title = "gradops." + op.name;
  const auto in_torch = c10::Dispatcher::singleton().findSchemaOrThrow(("aten::" + op.name).c_str(), overload_in_torch);
  PublicChoice& choice = *new PublicChoice{prepare, in_torch, op};  // it lives as long as the dispatcher
  const std::string signature = op.signature();
  choice.op.handle = define_composite(library, op.name + signature, std::bind_front(&PublicChoice::forward, &choice));
  define_composite(
      library, c10::str(op.name, "_backward(Tensor grad, ", signature.substr(1, signature.find(')')), " -> Tensor[]"),
      std::bind_front(&PublicChoice::backward, &choice));
  choice.within_backward = choice.op;
  choice.within_backward.title += "_backward";
}

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  define_choice(library, {.name = "maximum", .operands = {{"x"}, {"y"}}}, "",
                [](Arguments x) { return Choice{"_maximum", x.vec(), {0, 1}}; });
  define_choice(library, {.name = "minimum", .operands = {{"x"}, {"y"}}}, "",
                [](Arguments x) { return Choice{"_minimum", x.vec(), {0, 1}}; });
  define_choice(library, {.name = "where", .operands = {{"condition", "", at::kBool}, {"x"}, {"y"}}}, "self",
                [](Arguments x) { return Choice{"_select", x.vec(), {1, 2}}; });
  define_choice(library,
                {.name = "masked_fill", .operands = {{"x"}, {"mask", "", at::kBool}}, .options = "Scalar value"},
                "Scalar", [](Arguments x) {
                  const Tensor value = at::scalar_tensor(x[2].toScalar(), at::TensorOptions(x[0].toTensor().dtype()));
                  return Choice{"_select", {x[1], value, x[0]}, {2}};
                });
}

}  // namespace gradops::ops::pointwise::choices
