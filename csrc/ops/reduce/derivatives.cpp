// A plain backward pass runs one fused kernel. One that may itself be differentiated is made of differentiable ops, in
// float32 for the half types. docs/reductions.md has the formulas.
#include <ATen/OpMathType.h>

#include "ops/checks.h"
#include "ops/expression.h"
#include "ops/reduce/routine.h"

namespace gradops::ops::reductions {
namespace {

using E = Expression;

// An undefined tangent is zero.
E wide(const Tensor& x) { return x.defined() ? E(x.to(at::toOpMathType(x.scalar_type()))) : E(0); }

// Expressions along the reduced dimensions.
struct Rows {
  const IValue& dims;

  E operator()(Algorithm algorithm, const E& x) const { return E(call(algorithm, {x.tensor()}, dims)[0]); }
  E operator()(Algorithm algorithm, const E& u, const E& v) const {
    return E(call(algorithm, {u.tensor(), v.tensor()}, dims)[0]);
  }
  E sum(const E& x) const { return E(x.tensor().sum(dims.toDimVector(), /*keepdim=*/true)); }
  E dot(const E& direction, const E& x) const { return direction.is_zero() ? direction : sum(times(direction, x)); }
  E inverse_norm(const E& x) const {
    const E norm = (*this)(Algorithm::kNorm, x);
    return 1 / select(norm == 0, math::kInfinity, norm);
  }
};

// For an op from rows to a number, whose gradient the primitive kSlope gives.
template <Algorithm kFused, Algorithm kSlope> struct OfNumber {
  static Tensors backward(const Tensor& grad, const Tensors& in, const Tensors&, const IValue& dims) {
    if (can_fuse({grad, in[0]})) return call(kFused, {in[0], grad}, dims);
    return {times(wide(grad), Rows{dims}(kSlope, wide(in[0]))).tensor()};
  }
  static Tensor tangent(const Tensors& tangents, const Tensors& in, const Tensors&, const IValue& dims) {
    const Rows rows{dims};
    return rows.dot(wide(tangents[0]), rows(kSlope, wide(in[0]))).tensor().to(in[0].scalar_type());
  }
  static constexpr Derivatives kDerivatives{1, 0b1, 0, backward, tangent};
};

// For an op that is itself a gradient: its Jacobian is symmetric, so both modes take the same formula.
template <E (*kChange)(const Rows&, const E& direction, const E& x)> struct OfGradient {
  static Tensors backward(const Tensor& grad, const Tensors& in, const Tensors&, const IValue& dims) {
    return {kChange(Rows{dims}, wide(grad), wide(in[0])).tensor()};
  }
  static Tensor tangent(const Tensors& tangents, const Tensors& in, const Tensors& out, const IValue& dims) {
    return backward(tangents[0], in, out, dims)[0].to(in[0].scalar_type());
  }
};

// As in the fused kernel, a dominant element takes 1 - y^2 from the other squares.
E normalize_change(const Rows& rows, const E& direction, const E& x) {
  const E unit = rows(Algorithm::kNormalize, x), dominant(unit.tensor().abs().gt(reduce::kDominant));
  const E minor = select(dominant, 0, unit),
          along = select(dominant, rows.dot(direction, minor), rows.dot(direction, unit));
  return times(times(direction, select(dominant, rows.dot(minor, minor), 1)) - times(along, unit),
               rows.inverse_norm(x));
}

Tensors normalize_backward(const Tensor& grad, const Tensors& in, const Tensors& out, const IValue& dims) {
  if (can_fuse({grad, in[0]})) return call(Algorithm::kNormalizeBackward, {in[0], grad}, dims);
  return OfGradient<normalize_change>::backward(grad, in, out, dims);
}

// p (d - p . d). Shifting d changes nothing, and a shift that makes it 0 where p is largest keeps 1 - p from
// cancelling.
E softmax_change(const Rows& rows, const E& direction, const E& x) {
  const E p = rows(Algorithm::kSoftmax, x);
  if (equal(p.tensor().sym_numel(), 0)) return times(direction, p);
  const E is_top(p.tensor().eq(p.tensor().amax(rows.dims.toDimVector(), true)).to(p.tensor().scalar_type()));
  const E shifted = direction - rows.dot(direction, is_top / rows.sum(is_top));
  return times(shifted - rows.dot(shifted, p), p);
}

Tensors angle_backward(const Tensor& grad, const Tensors& in, const Tensors&, const IValue& dims) {
  if (can_fuse({grad, in[0], in[1]})) return call(Algorithm::kAngleBackward, {in[0], in[1], grad}, dims);
  const Rows rows{dims};
  const E g = wide(grad), u = wide(in[0]), v = wide(in[1]);
  return {times(g, rows(Algorithm::kAngleSlope, u, v)).tensor(), times(g, rows(Algorithm::kAngleSlope, v, u)).tensor()};
}

Tensor angle_tangent(const Tensors& tangents, const Tensors& in, const Tensors&, const IValue& dims) {
  const Rows rows{dims};
  const E u = wide(in[0]), v = wide(in[1]);
  const E by_u = rows.dot(wide(tangents[0]), rows(Algorithm::kAngleSlope, u, v));
  return (by_u + rows.dot(wide(tangents[1]), rows(Algorithm::kAngleSlope, v, u))).tensor().to(in[0].scalar_type());
}

// The two blocks of the angle's Hessian that the slope in u has. Both are symmetric.
class AngleHessian {
 public:
  AngleHessian(const IValue& dims, const E& u, const E& v)
      : rows_{dims},
        along_(rows_(Algorithm::kNormalize, u)),
        across_(-rows_(Algorithm::kNormalize, rows_(Algorithm::kAngleSlope, u, v))),
        angle_(rows_(Algorithm::kAngle, u, v)),
        is_flat_(rows_(Algorithm::kNorm, across_) == 0),
        over_u_(select(is_flat_, 0, rows_.inverse_norm(u))),
        over_v_(rows_.inverse_norm(v)),
        // Near pi the angle has lost the sine's digits, and the angle to -v has them.
        sine_(select(is_flat_, 1, E::value("sin", {select(angle_ < 2, angle_, rows_(Algorithm::kAngle, u, -v))}))) {}

  E in_u(const E& direction) const {
    if (direction.is_zero()) return 0;
    const E turned = times(rows_.dot(direction, across_), along_) + times(rows_.dot(direction, along_), across_);
    return times(times(turned + times(off_plane(direction), E::value("cos", {angle_}) / sine_), over_u_), over_u_);
  }

  E in_v(const E& direction) const {
    return direction.is_zero() ? direction : -times(times(off_plane(direction), over_u_), over_v_ / sine_);
  }

 private:
  E off_plane(const E& direction) const {
    return direction - times(rows_.dot(direction, along_), along_) - times(rows_.dot(direction, across_), across_);
  }

  const Rows rows_;
  const E along_, across_, angle_, is_flat_, over_u_, over_v_, sine_;
};

Tensors angle_slope_backward(const Tensor& grad, const Tensors& in, const Tensors&, const IValue& dims) {
  const AngleHessian hessian(dims, wide(in[0]), wide(in[1]));
  return {hessian.in_u(wide(grad)).tensor(), hessian.in_v(wide(grad)).tensor()};
}

Tensor angle_slope_tangent(const Tensors& tangents, const Tensors& in, const Tensors&, const IValue& dims) {
  const AngleHessian hessian(dims, wide(in[0]), wide(in[1]));
  return (hessian.in_u(wide(tangents[0])) + hessian.in_v(wide(tangents[1]))).tensor().to(in[0].scalar_type());
}

}  // namespace

const Derivatives kOfNorm = OfNumber<Algorithm::kNormBackward, Algorithm::kNormalize>::kDerivatives;
const Derivatives kOfLogsumexp = OfNumber<Algorithm::kLogsumexpBackward, Algorithm::kSoftmax>::kDerivatives;
const Derivatives kOfNormalize{1, 0b1, 0, normalize_backward, OfGradient<normalize_change>::tangent};
const Derivatives kOfSoftmax{1, 0b1, 0, OfGradient<softmax_change>::backward, OfGradient<softmax_change>::tangent};
const Derivatives kOfAngle{2, 0b11, 0, angle_backward, angle_tangent};
const Derivatives kOfAngleSlope{2, 0b11, 0, angle_slope_backward, angle_slope_tangent};

}  // namespace gradops::ops::reductions
