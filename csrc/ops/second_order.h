// Differentiates a backward op, whose outputs are grad * slope, in its operands.
#pragma once

#include "ops/expression.h"

namespace gradops::ops {

class SecondOrder {
 public:
  SecondOrder(const Op& backward, Arguments arguments);

  // direction * grad * d(slope of `output`) / d(operand), under the zero rule. Halves stay in float32, so that
  // the caller's sum is rounded once.
  Expression term(int output, int operand, const Tensor& direction) const;

 private:
  Expression widen(const IValue& input) const;

  const Op& op_;
  at::TensorOptions options_;
  Expression grad_ = 0;
  rules::Hessian<Expression> hessian_{0, 0, 0};
};

}  // namespace gradops::ops
