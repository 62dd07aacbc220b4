// The number type of a rule's `curvature`: a constant, or a tensor that dispatched ops compute.
#pragma once

#include <functional>

#include "ops/pointwise/rule_op.h"

namespace gradops::ops::pointwise {

// Lazy, so that a Hessian entry that nobody needs costs nothing.
class Expression {
 public:
  Expression(double constant) : constant_(constant) {}
  explicit Expression(std::function<Tensor()> make);
  explicit Expression(Tensor tensor);

  bool is_constant() const { return !lazy_; }
  bool is_zero() const { return is_constant() && constant_ == 0; }
  double constant() const;
  const Tensor& tensor() const;

  // Raises once it is needed.
  static Expression unsupported(const char* message);
  static Expression value(const char* rule, std::vector<Expression> arguments);
  static Expression slope(const char* rule, int operand, std::vector<Expression> arguments);

 private:
  struct Lazy {
    std::function<Tensor()> make;
    Tensor made;
  };
  double constant_ = 0;
  std::shared_ptr<Lazy> lazy_;
};

Expression operator-(const Expression& a);
Expression operator+(const Expression& a, const Expression& b);
Expression operator-(const Expression& a, const Expression& b);
Expression operator*(const Expression& a, const Expression& b);
Expression operator/(const Expression& a, const Expression& b);
Expression operator<(const Expression& a, double b);
Expression operator>(const Expression& a, double b);
Expression operator==(const Expression& a, double b);
Expression select(const Expression& condition, const Expression& a, const Expression& b);
// a b, and 0 wherever a is: the zero rule.
Expression chain(const Expression& a, const Expression& b);
// A zero that stays attached to x.
Expression flat(const Expression& x);

}  // namespace gradops::ops::pointwise
