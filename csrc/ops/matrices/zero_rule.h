// The vocabulary of a matrix op's derivatives. A plain backward pass may run one fused kernel. One that may itself be
// differentiated is made of differentiable ops.
#pragma once

#include <ATen/TensorOperators.h>
#include <ATen/ops/where.h>

#include "ops/autograd/modes.h"
#include "ops/matrices/matrix_op.h"

namespace gradops::ops::matrices {

// `factor` times x entry by entry, and 0 wherever `factor` is.
Tensor chain(const Tensor& factor, const Tensor& x);

// The zero rule for a whole matrix, without masking the result: where the direction is zero, a factor that is not
// finite gives way to one that is. The result then stays linear in the direction wherever that has a meaning.
class ZeroRule {
 public:
  ZeroRule(const Tensor& direction, const Tensor& result);
  Tensor operator()(const Tensor& factor) const;

 private:
  Tensor dropped_;
};

// Whether its entries can be looked at for free.
bool is_final_on_cpu(const Tensor& tensor);
// Whether it is plain, and one matrix whose first entry is not zero.
bool is_plainly_nonzero(const Tensor& x);
// Whether it is cheap to see that no direction of zeros meets a factor that is not finite.
bool zero_rule_is_idle(const Tensor& direction, const Tensor& factor);

// For each matrix, as a 1 x 1 one: whether any entry is not zero.
inline Tensor has_nonzero(const Tensor& matrices) { return matrices.ne(0).any(-1, true).any(-2, true); }
inline Tensor as_matrices(const Tensor& numbers) { return numbers.unsqueeze(-1).unsqueeze(-1); }

// One matrix each, of the same tensor subclass: a DTensor does not mix with plain tensors.
inline Tensor ones_like_one(const Tensor& matrices) {
  return matrices.new_ones_symint(matrices.sym_sizes().slice(matrices.dim() - 2));
}
inline Tensor identity(const Tensor& like) { return ones_like_one(like).tril().triu(); }

// The entries on and below a diagonal, or on and above it. The others are dropped, NaN or not.
inline Tensor triangle(const Tensor& x, bool upper, int64_t diagonal) {
  return chain(upper ? ones_like_one(x).triu(diagonal) : ones_like_one(x).tril(diagonal), x);
}

}  // namespace gradops::ops::matrices
