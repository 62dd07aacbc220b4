#include "ops/pointwise/expression.h"

#include <ATen/ops/where.h>

#include "ops/pointwise/parameters.h"

namespace gradops::ops::pointwise {

Expression::Expression(std::function<Tensor()> make) : lazy_(std::make_shared<Lazy>(Lazy{std::move(make), {}})) {}
Expression::Expression(Tensor tensor) : lazy_(std::make_shared<Lazy>(Lazy{{}, std::move(tensor)})) {}

const Tensor& Expression::tensor() const {
  TORCH_INTERNAL_ASSERT(!is_constant());
  if (!lazy_->made.defined()) lazy_->made = std::exchange(lazy_->make, nullptr)();
  return lazy_->made;
}

Expression Expression::value(const char* rule, std::vector<Expression> arguments) {
  return apply(rule_named(rule), rules::kForward, std::move(arguments));
}

Expression Expression::apply(const Rule& rule, GradMask grad_mask, std::vector<Expression> arguments) {
  return Expression([&rule, grad_mask, arguments = std::move(arguments)] {
    const size_t first = grad_mask != rules::kForward, inputs = first + rule.info.operand_count();
    const ScalarOverload scalars = arguments[first].is_constant()        ? kScalarX
                                   : arguments[inputs - 1].is_constant() ? kScalarY
                                                                         : kTensors;
    Stack stack;
    for (const Expression& x : arguments) {
      stack.push_back(stack.size() >= inputs ? box_parameter(rule.info.parameters[stack.size() - inputs], x.constant())
                      : x.is_constant()      ? IValue(x.constant())
                                             : IValue(x.tensor()));
    }
    return rule_op(rule, grad_mask, scalars).call(std::move(stack))[0];
  });
}

Expression operator<(const Expression& a, double b) {
  return Expression([=] { return a.tensor().lt(b); });
}
Expression operator>(const Expression& a, double b) {
  return Expression([=] { return a.tensor().gt(b); });
}
Expression operator==(const Expression& a, double b) {
  return Expression([=] { return a.tensor().eq(b); });
}

Expression select(const Expression& condition, const Expression& a, const Expression& b) {
  return Expression([=] {
    if (a.is_constant()) return at::where(condition.tensor(), a.constant(), b.tensor());
    if (b.is_constant()) return at::where(condition.tensor(), a.tensor(), b.constant());
    return at::where(condition.tensor(), a.tensor(), b.tensor());
  });
}

}  // namespace gradops::ops::pointwise
