// The polar decomposition and the nearest rotation. docs/linalg.md has the formulas.
#include <ATen/ops/linalg_det.h>

#include "ops/matrices/spectral.h"

namespace gradops::ops::matrices::polar {

using namespace kernels::matrices;
using E = pointwise::Expression;

void check_tall(const Call& call) {
  const bool is_rotation = call.option("is_rotation").toBool();
  const c10::SymInt rows = call["a"].sym_size(-2), columns = call["a"].sym_size(-1);
  call.require(!less(rows, columns) && !(is_rotation && less(columns, rows)), 0,
               is_rotation ? "a square matrix or a batch of them" : "a square or tall matrix or a batch of them");
}

Tensors large(const Call& call) {
  const Tensors factors = svd_in_aten(call["a"], /*is_full=*/false);
  const Tensor &values = factors[0], &left = factors[1], &vh = factors[2];
  if (call.option("is_rotation").toBool()) {
    const Tensor sign = at::linalg_det(left.matmul(vh)).sign();
    values.select(-1, -1).mul_(sign), left.select(-1, -1).mul_(sign.unsqueeze(-1));
  }
  return {left.matmul(vh), symmetric_part((vh.mT() * values.unsqueeze(-2)).matmul(vh)), vh.mT(), values};
}

// Reuses u and the vectors from the caller's SVD of a: where a singular value is 0, a new SVD might give another u.
Tensors from_factors(const Call& call) {
  const Tensor &u = call["given_u"], &vectors = call["given_vectors"], p = symmetric_part(u.mT().matmul(call["a"]));
  return {u.clone(), p, vectors.clone(), (p.matmul(vectors) * vectors).sum(-2)};
}

// Twice the skew x with p x + x p = the skew part of c.
Tensor spin(const Tensor& c, const Context& context) {
  return solve_sylvester(context["p"], c, context["vectors"], context["values"], kSkew).mul(2);
}

// The component of `direction` orthogonal to the columns of u, times p^-1. `along` is u^T direction.
E outside(const Tensor& direction, const Tensor& along, const Context& c) {
  if (!less(c["u"].sym_size(-1), c["u"].sym_size(-2))) return 0;
  const Tensor inverse = solve_sylvester(c["p"], identity(c["p"]).mul(2), c["vectors"], c["values"], kRoot);
  return E(direction_times(direction - times_direction(c["u"], along), inverse));
}

Tensors backward(const Tensors& grads, const Context& c) {
  const Tensor &u = c["u"], &p = c["p"];
  if (is_small_final_backward(grads, u))
    return call("polar_backward", with_flags(grads, {u, p, c["vectors"], c["values"]}));
  const Tensor along = grads[0].defined() ? times_direction(u.mT(), grads[0]) : Tensor();
  const Tensor by_p = grads[1].defined() ? symmetric_part(grads[1]) : Tensor();
  const E turning = or_zero(along) + (by_p.defined() ? E(times_direction(p, by_p)) : 0);
  const E inner = E(spin(turning.tensor(), c)) + or_zero(by_p);
  return {(E(times_direction(u, inner.tensor())) + (along.defined() ? outside(grads[0], along, c) : 0)).tensor()};
}

Tensors tangent(const Tensors& tangents, const Context& c) {
  const Tensor along = times_direction(c["u"].mT(), tangents[0]), turn = spin(along, c);
  return {(E(times_direction(c["u"], turn)) + outside(tangents[0], along, c)).tensor(),
          symmetric_part(along - direction_times(turn, c["p"]))};
}

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  const Slot a{"a", "mn"}, u{"u", "mn"}, p{"p", "nn"}, vectors{"vectors", "nn"}, values{"values", "n"};
  define(library,
         {.name = "polar",
          .operands = {a},
          .outputs = {u, p, vectors, values},
          .options = "bool is_rotation",
          .may_wait = true},
         checking(by<Polar>(large), check_tall), {{{"u", "p", "vectors", "values"}}, backward, tangent, 2});
  define(library,
         {.name = "polar_of_factors",
          .operands = {a, {"given_u", "mn"}, {"given_vectors", "nn"}},
          .outputs = {u, p, vectors, values},
          .title = "gradops.linalg.polar"},
         without_kernel(from_factors), {{{"u", "p", "vectors", "values"}}, backward, tangent, 2});
  define(library,
         {.name = "polar_backward",
          .operands = {{"by_u", "mn"}, {"by_p", "nn"}, u, p, vectors, values},
          .outputs = {{"by_a", "mn"}},
          .options = "bool has_u, bool has_p"},
         by<PolarBackward>());

  const auto add = [&](const char* name, Slot operand, std::vector<Slot> outputs, bool is_rotation) {
    define_public(library,
                  {.name = name, .operands = {operand}, .outputs = outputs, .autocast = Autocast::kFloat32OnCpu},
                  calling([=](const Call& call) { return KernelCall{op_named("polar"), {call["a"], is_rotation}}; },
                          outputs.size()));
  };
  add("polar", a, {u, p}, false);
  add("nearest_rotation", {"a", "nn"}, {u}, true);
}

}  // namespace gradops::ops::matrices::polar
