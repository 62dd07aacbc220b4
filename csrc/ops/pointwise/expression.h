// Arithmetic on tensors, by the rules' ops. The derivatives of row ops and matrix ops are written in it.
#pragma once

#include <functional>

#include "ops/graph/arithmetic.h"
#include "ops/pointwise/rule_op.h"

namespace gradops::ops::pointwise {

// A constant or a tensor. Lazy, so that a gradient that nobody needs costs nothing.
class Expression : public graph::Arithmetic<Expression> {
 public:
  Expression(double constant) : Arithmetic(constant) {}
  explicit Expression(std::function<Tensor()> make);
  explicit Expression(Tensor tensor);

  const Tensor& tensor() const;

  static Expression value(const char* rule, std::vector<Expression> arguments);
  // The arguments are those of the pass's op. One of two operands may be a constant.
  static Expression apply(const Rule& rule, GradMask grad_mask, std::vector<Expression> arguments);

 private:
  struct Lazy {
    std::function<Tensor()> make;
    Tensor made;
  };
  std::shared_ptr<Lazy> lazy_;
};

Expression operator<(const Expression& a, double b);
Expression operator>(const Expression& a, double b);
Expression operator==(const Expression& a, double b);
Expression select(const Expression& condition, const Expression& a, const Expression& b);

}  // namespace gradops::ops::pointwise
