// Eigenvalues and eigenvectors of a symmetric matrix. docs/linalg.md has the formulas.
#include "ops/matrices/spectral.h"

namespace gradops::ops::matrices::eigen {

using namespace kernels::matrices;
using E = pointwise::Expression;

Tensors large(const Call& call) { return eigh_in_aten(call["a"]); }

Tensors large_values(const Call& call) { return {eigvalsh_in_aten(call["a"])}; }

// The op that gives only values has to find the vectors.
Tensors factors_of(const Context& c) {
  return c.op.outputs.size() == 1 ? call("eigh", {c["a"]}) : Tensors{c["values"], c["vectors"]};
}

Tensors backward(const Tensors& given, const Context& c) {
  const Tensors factors = factors_of(c), grads{given[0], given.size() > 1 ? given[1] : Tensor()};
  const Tensor &values = factors[0], &vectors = factors[1];
  if (is_small_final_backward(grads, vectors)) return call("eigh_backward", with_flags(grads, factors));
  if (!grads[1].defined()) return {direction_times(chain(grads[0].unsqueeze(-2), vectors), vectors.mT())};
  E inner =
      Gaps(values, -1).of_gradient(E(skew_part(times_direction(vectors.mT(), grads[1]))), columns_in_use(grads[1]));
  if (grads[0].defined()) inner = inner + E(on_diagonal(grads[0], vectors));
  return {from_basis(vectors, inner.tensor(), vectors)};
}

Tensors tangent(const Tensors& tangents, const Context& c) {
  const Tensors factors = factors_of(c);
  const Tensor &values = factors[0], &vectors = factors[1];
  const Tensor inner = into_basis(vectors, symmetric_part(tangents[0]), vectors);
  Tensors results{inner.diagonal(0, -2, -1).clone(at::MemoryFormat::Contiguous)};
  if (c.op.outputs.size() > 1)
    results.push_back(times_direction(vectors, Gaps(values, -1).of_tangent(E(inner)).tensor()));
  return results;
}

// The matrix with the triangle that counts as its lower one.
Tensor lower_of(const Call& call) {
  const std::string& triangle = call.option("UPLO").toStringRef();
  const bool is_upper = triangle == "U" || triangle == "u";
  TORCH_CHECK_VALUE(is_upper || triangle == "L" || triangle == "l", call.op.title,
                    ": UPLO must be 'L' or 'U', but is '", triangle, "'");
  return is_upper ? call["a"].mT() : call["a"];
}

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  const Slot a{"a", "nn"}, values{"values", "n"}, vectors{"vectors", "nn"};
  define(library, {.name = "eigh", .operands = {a}, .outputs = {values, vectors}, .may_wait = true}, by<Eigh>(large),
         derivative_of_eigh());
  define(library, {.name = "eigvalsh", .operands = {a}, .outputs = {values}, .may_wait = true}, by<Eigh>(large_values),
         {{{"a"}}, backward, tangent});
  define(library,
         {.name = "eigh_backward",
          .operands = {{"by_values", "n"}, {"by_vectors", "nn"}, values, vectors},
          .outputs = {{"by_a", "nn"}},
          .options = "bool has_values, bool has_vectors"},
         by<EighBackward>());

  const auto add = [&](const std::string& name, std::vector<Slot> outputs, Function function) {
    define_public(library,
                  {.name = name,
                   .operands = {a},
                   .outputs = std::move(outputs),
                   .options = "str UPLO=\"L\"",
                   .autocast = Autocast::kFloat32OnCpu,
                   .for_complex = "aten::linalg_" + name},
                  std::move(function));
  };
  add("eigh", {values, vectors},
      calling([](const Call& call) { return KernelCall{op_named("eigh"), {lower_of(call)}}; }, 2));
  // Save the vectors, so that the backward pass needs no second factorisation.
  add("eigvalsh", {values}, calling([](const Call& call) {
        return KernelCall{op_named(is_recorded(call["a"]) ? "eigh" : "eigvalsh"), {lower_of(call)}};
      }));
}

}  // namespace gradops::ops::matrices::eigen

gradops::ops::Derivative gradops::ops::matrices::derivative_of_eigh() {
  return {{{"values", "vectors"}}, eigen::backward, eigen::tangent, 2};
}
