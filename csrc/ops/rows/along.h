// Helpers for the derivatives of row ops. A final backward pass may run one fused kernel. One that may itself be
// differentiated is composed of differentiable ops, in opmath (float32 for the half types).
#pragma once

#include <ATen/OpMathType.h>

#include "ops/autograd/modes.h"
#include "ops/pointwise/expression.h"
#include "ops/rows/row_op.h"

namespace gradops::ops::rows {

using pointwise::Expression;

// An undefined tensor is zero.
inline Expression to_opmath(const Tensor& x) {
  return x.defined() ? Expression(x.to(at::toOpMathType(x.scalar_type()))) : 0;
}

// Expressions along a call's `dims`. Reductions use keepdim, so that their results broadcast against the rows.
class Along {
 public:
  explicit Along(const Context& context)
      : dims_(context.option("dims")), keepdim_(context.option("keepdim").toBool()) {}
  explicit Along(int64_t dim) : dims_(std::vector{dim}), keepdim_(true) {}

  // Runs a row op on tensors that are shaped like those of the call.
  Tensors kernel(const char* name, Stack operands, const Stack& options = {}) const {
    return run(name, std::move(operands), keepdim_, options);
  }
  Expression operator()(const char* name, std::initializer_list<Expression> operands, const Stack& options = {}) const {
    Stack tensors;
    for (const Expression& operand : operands) tensors.emplace_back(operand.tensor());
    return Expression(run(name, std::move(tensors), true, options)[0]);
  }

  // Converts a tensor with one number per row from the call's `keepdim` to keepdim=true. to_numbers converts back.
  Expression from_numbers(Tensor numbers) const {
    const c10::DimVector dims = dims_.toDimVector();
    for (auto dim = dims.rbegin(); !keepdim_ && numbers.defined() && dim != dims.rend(); ++dim)
      numbers = numbers.unsqueeze(*dim);
    return to_opmath(numbers);
  }
  Tensor to_numbers(const Expression& x) const {
    Tensor numbers = x.tensor();
    // One at a time, since the DTensor of torch 2.11 cannot squeeze several.
    for (const int64_t dim : keepdim_ ? c10::DimVector() : dims_.toDimVector()) numbers = numbers.squeeze(dim);
    return numbers;
  }

  // To torch an empty list means all dimensions. Here it means a row of one element.
  Expression sum(const Expression& x) const {
    return dims_.toListRef().empty() ? x : Expression(x.tensor().sum(dims_.toDimVector(), /*keepdim=*/true));
  }
  // Under the zero rule.
  Expression dot(const Expression& direction, const Expression& x) const {
    return direction.is_zero() ? direction : sum(chain(direction, x));
  }
  // d - p . d for probabilities p. It is invariant under a shift of d, so shift d to 0 at a dominant p, which avoids
  // the cancellation in 1 - p.
  Expression centred(const Expression& direction, const Expression& p) const {
    const Expression shifted = direction - sum(select(p > kernels::rows::kDominant, direction, 0));
    return shifted - dot(shifted, p);
  }
  // 0 at the zero vector.
  Expression inverse_norm(const Expression& x) const {
    const Expression norm = (*this)("norm", {x});
    return 1 / select(norm == 0, math::kInfinity, norm);
  }

 private:
  Tensors run(const char* name, Stack arguments, bool keepdim, const Stack& options) const {
    arguments.insert(arguments.end(), {dims_, keepdim});
    arguments.insert(arguments.end(), options.begin(), options.end());
    return op_named(name).call(std::move(arguments));
  }

  IValue dims_;
  bool keepdim_;
};

}  // namespace gradops::ops::rows
