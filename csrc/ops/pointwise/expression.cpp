#include "ops/pointwise/expression.h"

#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/where.h>

#include "ops/pointwise/parameters.h"

namespace gradops::ops::pointwise {
namespace {

// Runs one pass of a rule. A backward pass gets a gradient of 1.
Expression apply(const char* name, Pass pass, std::vector<Expression> arguments) {
  return Expression([name, pass, arguments = std::move(arguments)] {
    const Rule* found = find_rule(name);
    TORCH_CHECK(found, "gradops has no rule named ", name);
    const Rule& rule = *found;
    const int operands = rule.info.operand_count();
    const Form form = arguments[0].is_constant()                    ? kNumberX
                      : operands == 2 && arguments[1].is_constant() ? kNumberY
                                                                    : kTensors;
    Stack stack;
    if (pass != rules::kForward)
      stack.emplace_back(at::scalar_tensor(1, arguments[form == kNumberX].tensor().options()));
    for (int k = 0; k < operands; ++k) {
      stack.push_back(is_number(form, k) ? IValue(arguments[k].constant()) : IValue(arguments[k].tensor()));
    }
    for (int k = 0; k < rule.info.parameter_count(); ++k) {
      stack.push_back(box_parameter(rule.info.parameters[k], arguments[operands + k].constant()));
    }
    return rule.ops[pass][form]->call(std::move(stack))[0];
  });
}

bool both_constant(const Expression& a, const Expression& b) { return a.is_constant() && b.is_constant(); }

}  // namespace

Expression::Expression(std::function<Tensor()> make) : lazy_(std::make_shared<Lazy>(Lazy{std::move(make), {}})) {}
Expression::Expression(Tensor tensor) : lazy_(std::make_shared<Lazy>(Lazy{{}, std::move(tensor)})) {}

double Expression::constant() const {
  TORCH_INTERNAL_ASSERT(is_constant());
  return constant_;
}

const Tensor& Expression::tensor() const {
  TORCH_INTERNAL_ASSERT(!is_constant());
  if (!lazy_->made.defined()) lazy_->made = std::exchange(lazy_->make, nullptr)();
  return lazy_->made;
}

Expression Expression::unsupported(const char* message) {
  return Expression([message]() -> Tensor { C10_THROW_ERROR(NotImplementedError, message); });
}

Expression Expression::value(const char* rule, std::vector<Expression> arguments) {
  return apply(rule, rules::kForward, std::move(arguments));
}

Expression Expression::slope(const char* rule, int operand, std::vector<Expression> arguments) {
  return apply(rule, pass_for(operand), std::move(arguments));
}

Expression operator-(const Expression& a) { return a.is_constant() ? -a.constant() : Expression::value("neg", {a}); }

Expression operator+(const Expression& a, const Expression& b) {
  if (a.is_zero() || b.is_zero()) return a.is_zero() ? b : a;
  return both_constant(a, b) ? a.constant() + b.constant() : Expression::value("add", {a, b, 1});
}

Expression operator-(const Expression& a, const Expression& b) {
  if (b.is_zero()) return a;
  return both_constant(a, b) ? a.constant() - b.constant() : Expression::value("sub", {a, b, 1});
}

Expression operator*(const Expression& a, const Expression& b) {
  return both_constant(a, b) ? a.constant() * b.constant() : Expression::value("mul", {a, b});
}

Expression operator/(const Expression& a, const Expression& b) {
  return both_constant(a, b) ? a.constant() / b.constant() : Expression::value("div", {a, b});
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

Expression chain(const Expression& a, const Expression& b) {
  if (b.is_zero()) return 0;
  return b.is_constant() && b.constant() == 1 ? a : Expression::value("_times", {a, b});
}

Expression flat(const Expression& x) { return Expression::value("_flat", {x}); }

}  // namespace gradops::ops::pointwise
