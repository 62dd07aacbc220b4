#include "ops/second_order.h"

#include <ATen/OpMathType.h>
#include <ATen/ops/scalar_tensor.h>

#include "ops/parameters.h"
#include "ops/types.h"

namespace gradops::ops {

SecondOrder::SecondOrder(const Op& backward, Arguments arguments) : op_(backward) {
  if (!op_.rule.curvature) return;
  options_ = arguments[0].toTensor().options().dtype(at::toOpMathType(output_type(op_, arguments)));
  grad_ = widen(arguments[0]);
  if (const Rule* shortcut = op_.form == kNumberY ? op_.rule.shortcut_for(arguments[2]) : nullptr) {
    hessian_ = shortcut->curvature({widen(arguments[1])});
    return;
  }
  std::vector<Expression> expressions;
  for (int k = 1; k < op_.input_count(); ++k) expressions.push_back(widen(arguments[k]));
  const auto parameters = read_parameters(op_, arguments);
  expressions.insert(expressions.end(), parameters.begin(), parameters.end());
  hessian_ = op_.rule.curvature(expressions);
}

Expression SecondOrder::widen(const IValue& input) const {
  return Expression([input, options = options_] {
    if (!input.isTensor()) return at::scalar_tensor(input.toScalar(), options);
    return input.toTensor().to(c10::typeMetaToScalarType(options.dtype()));
  });
}

Expression SecondOrder::term(int output, int operand, const Tensor& direction) const {
  const int index = op_.operand_of_output(output) + operand;
  const Expression& entry = index == 0 ? hessian_.xx : index == 1 ? hessian_.xy : hessian_.yy;
  return times(widen(direction), times(grad_, entry));
}

}  // namespace gradops::ops
