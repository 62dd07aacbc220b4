// A plain backward pass runs one fused kernel. One that may itself be differentiated is made of differentiable ops.
#include "ops/linalg/derivatives.h"

#include <ATen/LegacyBatchedTensorImpl.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/linalg_solve_triangular.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

namespace gradops::ops::matrices {
namespace {

// Only such a tensor can be looked at for free.
bool is_plain(const Tensor& tensor) {
  return tensor.is_cpu() && !tensor.unsafeGetTensorImpl()->is_python_dispatch() && !at::isBatchedTensor(tensor) &&
         !c10::impl::dispatch_mode_enabled() && can_fuse({tensor}) && tensor.has_storage() && !tensor._is_zerotensor();
}

// One matrix, whose first entry is not zero.
bool is_plainly_nonzero(const Tensor& x) {
  if (!is_plain(x) || x.numel() == 0 || x.numel() != x.size(-2) * x.size(-1)) return false;
  return x.scalar_type() == at::kDouble ? *x.const_data_ptr<double>() != 0 : *x.const_data_ptr<float>() != 0;
}

Tensor identity(const Tensor& like) { return ones_like_one(like).tril().triu(); }

// The zero rule for a whole matrix, without masking the result: where the direction is zero, a factor that is not
// finite gives way to one that is. The result then stays linear in the direction wherever that has a meaning.
class ZeroRule {
 public:
  ZeroRule(const Tensor& direction, const Tensor& result) {
    if (zero_rule_is_idle(direction, result)) return;
    dropped_ = has_nonzero(result.isfinite().logical_not()) & has_nonzero(direction).logical_not();
  }
  Tensor operator()(const Tensor& factor) const {
    return dropped_.defined() ? at::where(dropped_, identity(factor), factor) : factor;
  }

 private:
  Tensor dropped_;
};

Tensor solve(const Tensor& a, const Tensor& b) { return call(Algorithm::kSolve, {a, b})[0]; }
Tensor total(const Tensor& matrices) { return matrices.sum({-2, -1}, /*keepdim=*/true); }
Tensor symmetric_part(const Tensor& x) { return (x + x.mT()).mul(0.5); }

// -X D X
Tensor inverse_change(const Tensor& direction, const Tensor& inverse) {
  const Tensor x = ZeroRule(direction, inverse)(inverse);
  return x.matmul(direction).matmul(x).neg();
}

Tensors invert_backward(const Tensor& grad, const Tensors&, const Tensors& out, const IValue&) {
  if (can_fuse({grad, out[0]}) && is_small(grad)) return call(Algorithm::kInvertBackward, {grad, out[0]});
  return {inverse_change(grad, out[0].mT())};
}

Tensor invert_tangent(const Tensors& tangents, const Tensors&, const Tensors& out, const IValue&) {
  return inverse_change(tangents[0], out[0]);
}

Tensors solve_backward(const Tensor& grad, const Tensors& in, const Tensors& out, const IValue&) {
  if (can_fuse({grad, out[0]})) return call(Algorithm::kSolveBackward, {out[1], out[2], grad, out[0]});
  const ZeroRule finite(grad, out[0]);
  const Tensor by_b = solve(finite(in[0]).mT(), grad);
  return {by_b.neg().matmul(finite(out[0]).mT()), by_b};
}

Tensor solve_tangent(const Tensors& tangents, const Tensors& in, const Tensors& out, const IValue&) {
  Tensor change = tangents[1];
  if (tangents[0].defined()) {
    const Tensor from_a = tangents[0].matmul(ZeroRule(tangents[0], out[0])(out[0]));
    change = change.defined() ? change - from_a : from_a.neg();
  }
  return solve(ZeroRule(change, out[0])(in[0]), change);
}

// L^-1 S L^-T for a lower triangular L, and likewise for an upper one.
Tensor solve_both_sides(const Tensor& triangle, const Tensor& s, bool upper) {
  const Tensor half = at::linalg_solve_triangular(triangle, s, upper, /*left=*/true);
  return at::linalg_solve_triangular(triangle.mT(), half, !upper, /*left=*/false);
}

// The lower triangle, with half the diagonal.
Tensor lower_half(const Tensor& x) {
  const Tensor eye = identity(x);
  return times(eye.cumsum(0) - eye.mul(0.5), x);
}

// A factorisation that failed has a pivot that is not positive, though it may be finite.
Tensor usable_factor(const Tensor& direction, const Tensor& l) {
  if (is_plainly_nonzero(direction)) return l;
  return ZeroRule(direction, l.diagonal(0, -2, -1).unsqueeze(-1).log())(l);
}

Tensors cholesky_backward(const Tensor& grad, const Tensors&, const Tensors& out, const IValue&) {
  if (can_fuse({grad, out[0]}) && is_small(grad)) return call(Algorithm::kCholeskyBackward, {grad, out[0]});
  const Tensor l = usable_factor(grad, out[0]), product = l.mT().matmul(grad).tril();
  return {solve_both_sides(l.mT(), (product + product.tril(-1).mT()).mul(0.5), /*upper=*/true)};
}

Tensor cholesky_tangent(const Tensors& tangents, const Tensors&, const Tensors& out, const IValue&) {
  const Tensor l = usable_factor(tangents[0], out[0]);
  return l.matmul(lower_half(solve_both_sides(l, symmetric_part(tangents[0]), /*upper=*/false)));
}

Tensors determinant_backward(const Tensor& grad, const Tensors& in, const Tensors&, const IValue&) {
  return {times(grad, call(Algorithm::kCofactors, in)[0])};
}

Tensor determinant_tangent(const Tensors& tangents, const Tensors& in, const Tensors&, const IValue&) {
  return total(times(tangents[0], call(Algorithm::kCofactors, in)[0]));
}

Tensor inverse_transpose(const Tensors& in) {
  return can_fuse({in[0]}) ? call(Algorithm::kInverseTranspose, {in[1], in[2]})[0]
                           : call(Algorithm::kInvert, {in[0]})[0].mT();
}

Tensors log_determinant_backward(const Tensor& grad, const Tensors& in, const Tensors&, const IValue&) {
  return {times(grad, inverse_transpose(in))};
}

Tensor log_determinant_tangent(const Tensors& tangents, const Tensors& in, const Tensors&, const IValue&) {
  return total(times(tangents[0], inverse_transpose(in)));
}

// Cofactors are linear in each row but their own. So they change by the sum, over i, of the cofactors of A with row i
// taken from the direction. That needs no inverse and holds at every order, for n times the work.
Tensor cofactors_change(const Tensor& direction, const Tensor& a) {
  const Tensor is_row = identity(a).to(at::kBool).unsqueeze(-1);
  const Tensor replaced = at::where(is_row, direction.unsqueeze(-3), ZeroRule(direction, a)(a).unsqueeze(-3));
  const Tensors lu = call(Algorithm::kFactor, {replaced});
  return at::where(is_row, 0, call(Algorithm::kCofactors, {replaced, lu[0], lu[1]})[0]).sum(-3);
}

// The Hessian of det is symmetric, so both modes take the same formula.
Tensors cofactors_backward(const Tensor& grad, const Tensors& in, const Tensors&, const IValue&) {
  return {cofactors_change(grad, in[0])};
}
Tensor cofactors_tangent(const Tensors& tangents, const Tensors& in, const Tensors&, const IValue&) {
  return cofactors_change(tangents[0], in[0]);
}

Tensors trace_backward(const Tensor& grad, const Tensors& in, const Tensors&, const IValue&) {
  if (!is_plain(grad)) return {times(identity(in[0]), grad)};
  Tensor result = at::zeros(in[0].sizes(), grad.options());
  result.diagonal(0, -2, -1).copy_(grad.squeeze(-1));
  return {result};
}

Tensor trace_tangent(const Tensors& tangents, const Tensors&, const Tensors&, const IValue&) {
  return call(Algorithm::kTrace, tangents)[0];
}

// direction x v, under the zero rule
Tensor cross_change(const Tensor& direction, const Tensor& v) {
  return call(Algorithm::kCross, {direction, ZeroRule(direction, v)(v)})[0];
}

Tensors cross_backward(const Tensor& grad, const Tensors& in, const Tensors&, const IValue&) {
  if (can_fuse({grad, in[0], in[1]})) return call(Algorithm::kCrossBackward, {grad, in[0], in[1]});
  return {call(Algorithm::kCross, {ZeroRule(grad, in[1])(in[1]), grad})[0], cross_change(grad, in[0])};
}

Tensor cross_tangent(const Tensors& tangents, const Tensors& in, const Tensors&, const IValue&) {
  if (!tangents[1].defined()) return cross_change(tangents[0], in[1]);
  const Tensor from_y = cross_change(tangents[1], in[0]);
  return tangents[0].defined() ? cross_change(tangents[0], in[1]) - from_y : from_y.neg();
}

}  // namespace

bool zero_rule_is_idle(const Tensor& direction, const Tensor& factor) {
  return is_plainly_nonzero(direction) || (is_plain(factor) && std::isfinite(factor.sum().item().toDouble()));
}

Tensor ones_like_one(const Tensor& matrices) {
  return matrices.new_ones_symint(matrices.sym_sizes().slice(matrices.dim() - 2));
}

Tensor has_nonzero(const Tensor& matrices) { return matrices.ne(0).any(-1, true).any(-2, true); }

const Derivatives kOfInvert{1, 0, 0b1, invert_backward, invert_tangent};
const Derivatives kOfSolve{2, 0b1, 0b111, solve_backward, solve_tangent};
const Derivatives kOfCholesky{1, 0, 0b1, cholesky_backward, cholesky_tangent};
const Derivatives kOfDeterminant{1, 0b111, 0, determinant_backward, determinant_tangent};
const Derivatives kOfLogDeterminant{1, 0b111, 0, log_determinant_backward, log_determinant_tangent};
const Derivatives kOfCofactors{1, 0b1, 0, cofactors_backward, cofactors_tangent};
const Derivatives kOfTrace{1, 0b1, 0, trace_backward, trace_tangent};
const Derivatives kOfCross{2, 0b11, 0, cross_backward, cross_tangent};

}  // namespace gradops::ops::matrices
