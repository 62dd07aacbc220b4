// What the factorisations and the functions of matrices share. docs/linalg.md has the formulas.
#pragma once

#include "kernels/matrices/scalar_function.h"
#include "ops/matrices/product.h"
#include "ops/pointwise/expression.h"

namespace gradops::ops::matrices {

using pointwise::Expression;

// LAPACK raises for a non-finite matrix. This replaces such matrices by zeros, and their results by NaN.
class FiniteMatrices {
 public:
  explicit FiniteMatrices(const Tensor& a);
  Tensor matrices(const Tensor& result) const;
  Tensor vectors(const Tensor& result) const;

  Tensor finite;

 private:
  Tensor is_bad_;
};

// Bit-identical to torch's eigenvalues and eigenvectors, unless cuSOLVER would get them wrong.
Tensors checked_eigh(const Tensor& a, std::string_view triangle);

// Through ATen, in the order of the private ops' outputs.
Tensors eigh_in_aten(const Tensor& a);
Tensor eigvalsh_in_aten(const Tensor& a);
Tensors svd_in_aten(const Tensor& a, bool is_full);

// An undefined tensor is zero.
inline Expression or_zero(const Tensor& x) { return x.defined() ? Expression(x) : 0; }
inline Tensor symmetric_part(const Tensor& x) { return (x + x.mT()).mul(0.5); }
inline Tensor skew_part(const Tensor& x) { return (x - x.mT()).mul(0.5); }
Tensor on_diagonal(const Tensor& values, const Tensor& like);

// Divides the entries (i, j) by values[j] + sign values[i] under the zero rule, and drops the diagonal.
class Gaps {
 public:
  Gaps(const Tensor& values, int sign);
  Expression of_tangent(const Expression& x) const { return chain(x, 1 / Expression(gaps_)); }
  // NaN where a gap is 0 and either of its two vectors has a non-zero gradient, which `uses` flags for each vector.
  Expression of_gradient(const Expression& x, const Expression& uses) const;

 private:
  bool is_final_on_cpu_;
  Tensor gaps_;
};

// Whether each column has an entry that is not zero, in either tensor. One may be undefined.
Expression columns_in_use(const Tensor& first, const Tensor& second = {});

// Solves p x + x p = the symmetric part of c, or with kSkew its skew part. `vectors` and `values` are the
// eigendecomposition of p.
Tensor solve_sylvester(const Tensor& p, const Tensor& c, const Tensor& vectors, const Tensor& values,
                       kernels::matrices::FunctionKind kind);

// Whether a fused backward kernel applies: small matrices, and a final backward. Gradients may be undefined.
bool is_small_final_backward(const Tensors& grads, const Tensor& output);
// The arguments of such a kernel: the gradients, the outputs, and whether each gradient is defined. An undefined
// gradient is replaced by its output, as a placeholder.
Stack with_flags(const Tensors& grads, const Tensors& outputs);

// For an op with the outputs of ours. torch holds the extra columns of a full SVD still.
Derivative derivative_of_eigh();
Derivative derivative_of_svd(bool moves_extra_columns);

}  // namespace gradops::ops::matrices
