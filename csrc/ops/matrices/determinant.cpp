// Determinants. Their private ops take a matrix and its LU factors. docs/linalg.md has the formulas.
#include <ATen/ops/eye.h>
#include <ATen/ops/linalg_det.h>
#include <ATen/ops/linalg_svd.h>

#include "ops/matrices/lu.h"
#include "ops/matrices/zero_rule.h"

namespace gradops::ops::matrices::determinant {

using namespace kernels::matrices;

Tensors large_determinant(const Call& c) {
  const LargeLu lu = LargeLu::given(c);
  if (!lu.is_scaled()) return {};
  const auto [fraction, exponent] = lu.determinant();
  return {times_power_of_two(fraction, exponent) + 0};
}

Tensors large_log_determinant(const Call& c) {
  const LargeLu lu = LargeLu::given(c);
  if (!lu.is_scaled()) return {};
  const auto [fraction, exponent] = lu.determinant();
  return {fraction.abs().log().add(exponent, math::kLn2), fraction.sign()};
}

Tensors large_inverse_transpose(const Call& c) { return {LargeLu::given(c).inverse().mT()}; }

// U diag(the product of the other singular values) V^T, with the sign of det(U V^T).
Tensor cofactors_by_svd(const Tensor& a) {
  const auto [u, s, vt] = at::linalg_svd(a);
  const Tensor is_own = at::eye(s.size(-1), s.options().dtype(at::kBool));
  const Tensor others = at::where(is_own, 1, s.unsqueeze(-1)).prod(-2, true, at::kDouble).to(s.scalar_type());
  const Tensor signs = as_matrices((at::linalg_det(u) * at::linalg_det(vt)).sign());
  // If a row is all zeros, the cofactors of the other rows must be exactly zero: the zero rule relies on that.
  const Tensor is_blank = a.eq(0).all(-1, true);
  return at::where(is_blank.sum(-2, true) > is_blank, 0, (u * others).matmul(vt) * signs);
}

Tensors large_cofactors(const Call& c) {
  const LargeLu lu = LargeLu::given(c);
  const Tensor regular = lu.cofactors();
  if (std::isfinite(regular.sum().item().toDouble())) return {regular};
  const Tensor a = c["a"].expand_as(regular);
  const Tensor singular = has_nonzero(~lu.inverse().isfinite()) & ~has_nonzero(~a.isfinite());
  if (!singular.any().item().toBool()) return {regular};
  return {at::where(singular, cofactors_by_svd(at::where(singular, a, 0)), regular)};
}

Stack with_factors(const Tensor& a) {
  const Tensors factors = call("lu", {a});
  return {a, factors[0], factors[1]};
}

Tensor cofactors(Stack operands) {
  const char* name = is_small(operands[0].toTensor()) ? "cofactors" : "large_cofactors";
  return call(name, std::move(operands))[0];
}

Tensor slope_of_det(const Context& c) { return cofactors({c["a"], c["lu"], c["pivots"]}); }

Tensor slope_of_log(const Context& c) {
  return is_final_backward({c["a"]}) ? call("inverse_transpose", {c["a"], c["lu"], c["pivots"]})[0]
                                     : call("inv", {c["a"]})[0].mT();
}

template <Tensor (*kSlope)(const Context&)> Derivative from_slope() {
  return {
      {{"a", "lu", "pivots"}},
      [](const Tensors& grads, const Context& c) { return Tensors{chain(as_matrices(grads[0]), kSlope(c))}; },
      [](const Tensors& tangents, const Context& c) { return Tensors{chain(tangents[0], kSlope(c)).sum({-2, -1})}; }};
}

// A cofactor is linear in every row except its own, and so are its derivatives. So the directional derivative is the
// sum over i of the value at A with row i replaced by the direction's. That needs no inverse, but n times the work.
template <class At> Tensor change_by_rows(const Tensor& a, const Tensor& direction, At value_at) {
  const Tensor is_row = identity(a).to(at::kBool).unsqueeze(-1);
  const Tensor replaced = at::where(is_row, direction.unsqueeze(-3), ZeroRule(direction, a)(a).unsqueeze(-3));
  return at::where(is_row, 0, value_at(replaced, is_row)).sum(-3);
}

Tensor cofactors_change_by_rows(const Tensor& a, const Tensor& direction) {
  return change_by_rows(a, direction, [](const Tensor& b, const Tensor&) { return cofactors(with_factors(b)); });
}

// det(A) (sum(Y D) Y - Y D^T Y) for Y = A^-T, in double. Cancellation grows with the ratio of A's two smallest singular
// values. Where it costs a double result 13 bits, or would show in a float, fall back to change_by_rows.
Tensors large_cofactors_change(const Call& c) {
  const Tensor direction = c["direction"].to(at::kDouble);
  const LargeLu lu = LargeLu::computed(c, c["a"].to(at::kDouble));
  const Tensor y = lu.inverse().mT(), most = direction.abs().amax({-2, -1});
  const Tensor change = (y * direction).sum({-2, -1}, true) * y - y.matmul(direction.mT()).matmul(y);
  const auto [fraction, exponent] = lu.determinant();
  Tensor result = times_power_of_two(change * as_matrices(fraction), as_matrices(exponent)).to(c.type);
  const double allowed = c.type == at::kDouble ? 0x1p13 : 0x1p29;
  const Tensor cancels = ~(y.square().sum({-2, -1}) * most < allowed * change.norm(2, {-2, -1}));
  if (!cancels.any().item().toBool()) return {result};
  const c10::List<std::optional<Tensor>> chosen{(cancels & most.ne(0)).unsqueeze(0)};  // a mask needs a dimension
  const auto pick = [&](const Tensor& x) { return x.expand_as(result).unsqueeze(0).index(chosen); };
  result.masked_fill_(as_matrices(cancels), 0);
  result.unsqueeze(0).index_put_(chosen, cofactors_change_by_rows(pick(c["a"]), pick(c["direction"])));
  return {result};
}

Tensor second_derivative(const Tensor& a, const Tensor& direction) {
  return is_small(a) ? cofactors_change_by_rows(a, direction) : call("large_cofactors_change", {a, direction})[0];
}

Tensor third_derivative(const Context& c, const Tensor& other) {
  return change_by_rows(c["a"], c["direction"], [&](const Tensor& b, const Tensor& is_row) {
    return second_derivative(b, at::where(is_row, 0, other.unsqueeze(-3)));
  });
}

// The derivatives of det are symmetric in their directions, so forward and reverse mode share these formulas.
Tensors cofactors_change(const Tensors& directions, const Context& c) {
  return {second_derivative(c["a"], directions[0])};
}

Tensors third_gradients(const Tensors& grads, const Context& c) {
  return {c.wants(0) ? third_derivative(c, grads[0]) : Tensor(),
          c.wants(1) ? second_derivative(c["a"], grads[0]) : Tensor()};
}

Tensors third_tangent(const Tensors& tangents, const Context& c) {
  if (!tangents[0].defined()) return {second_derivative(c["a"], tangents[1])};
  const Tensor from_a = third_derivative(c, tangents[0]);
  return {tangents[1].defined() ? from_a + second_derivative(c["a"], tangents[1]) : from_a};
}

// The transpose has the same determinant, and LAPACK takes it without a slow transposing copy.
Tensor for_lapack(const Tensor& a) { return less(64, a.sym_size(-1)) ? a.mT() : a; }

// The public slogdet returns (sign, log). The private op returns (log, sign), as differentiable outputs come first.
Function function(const char* name) {
  const auto private_call = [=](const Call& c) { return KernelCall{op_named(name), with_factors(for_lapack(c["a"]))}; };
  return {
      [=](const Call& c) {
        Tensors outputs = private_call(c).outputs();
        std::ranges::reverse(outputs);
        return outputs;
      },
      [=](const Call& c, const Tensors& grads) { return Tensors{for_lapack(private_call(c).gradients(c, grads)[0])}; }};
}

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  const Slot a{"a", "nn"}, det{"det"}, log{"log"}, sign{"sign"}, slope{"slope", "nn"};
  const std::vector<Slot> operands{a, kLu, kPivots};
  const Derivative of_cofactors{{{"a"}}, cofactors_change, cofactors_change};
  define(library, {.name = "det", .operands = operands, .outputs = {det}}, by<Determinant>(large_determinant),
         from_slope<slope_of_det>());
  define(library, {.name = "slogdet", .operands = operands, .outputs = {log, sign}},
         by<LogDeterminant>(large_log_determinant), from_slope<slope_of_log>());
  define(library, {.name = "cofactors", .operands = operands, .outputs = {slope}}, by<Cofactors>(), of_cofactors);
  // may_wait: checking whether a large matrix is singular synchronises with the GPU.
  define(library, {.name = "large_cofactors", .operands = operands, .outputs = {slope}, .may_wait = true},
         by<Cofactors>(large_cofactors), of_cofactors);
  define(library,
         {.name = "large_cofactors_change", .operands = {a, {"direction", "nn"}}, .outputs = {slope}, .may_wait = true},
         without_kernel(large_cofactors_change), {{{"a", "direction"}, {"a"}}, third_gradients, third_tangent});
  define(library, {.name = "inverse_transpose", .operands = operands, .outputs = {slope}},
         by<InverseTranspose>(large_inverse_transpose));

  define_public(library, {.name = "det", .operands = {a}, .outputs = {det}, .for_complex = "aten::linalg_det"},
                function("det"));
  define_public(library,
                {.name = "slogdet", .operands = {a}, .outputs = {sign, log}, .for_complex = "aten::linalg_slogdet"},
                function("slogdet"));
}

}  // namespace gradops::ops::matrices::determinant
