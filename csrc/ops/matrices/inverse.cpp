// The inverse. docs/linalg.md has the formulas.
#include "ops/matrices/lu.h"
#include "ops/matrices/zero_rule.h"

namespace gradops::ops::matrices::inverse {

using namespace kernels::matrices;

// LAPACK is column-major, so inverting the transpose gives a row-major result without a copy.
Tensors large(const Call& call) {
  const bool by_columns = call.option("by_columns").toBool();
  const LargeLu lu = LargeLu::computed(call, by_columns ? call["a"] : call["a"].mT());
  return {by_columns ? lu.inverse() : lu.inverse().mT(), lu.stored[2]};
}

// -X D X
Tensor change(const Tensor& direction, const Tensor& inverse) {
  const Tensor x = ZeroRule(direction, inverse)(inverse);
  return x.matmul(direction).matmul(x).neg();
}

Tensors backward(const Tensors& grads, const Context& c) {
  if (is_final_backward({grads[0], c["inverse"]}) && is_small(grads[0]))
    return call("inv_backward", {grads[0], c["inverse"]});
  return {change(grads[0], c["inverse"].mT())};
}

Tensors tangent(const Tensors& tangents, const Context& c) { return {change(tangents[0], c["inverse"])}; }

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  const Slot a{"a", "nn"}, inverse{"inverse", "nn", {}, Slot::kAsOptionSays};
  define(library, {.name = "inv", .operands = {a}, .outputs = {inverse, kInfo}, .options = "bool by_columns=False"},
         by<Invert>(large, kSingular), {{{"inverse"}}, backward, tangent});
  define(library, {.name = "inv_backward", .operands = {{"grad", "nn"}, inverse}, .outputs = {{"by_a", "nn"}}},
         by<InvertBackward>());

  const auto add = [&](const char* name, bool raises, const char* for_complex) {
    define_public(library,
                  {.name = name,
                   .operands = {a},
                   .outputs = raises ? std::vector{inverse} : std::vector{inverse, kInfo},
                   .autocast = Autocast::kFloat32OnCpu,
                   .for_complex = for_complex},
                  calling([=](const Call& call) { return fallible_call(call, raises, "inv", {call["a"]}); }));
  };
  add("inv", true, "aten::linalg_inv");
  add("inverse", true, "aten::linalg_inv");
  add("inv_ex", false, "aten::linalg_inv_ex");
}

}  // namespace gradops::ops::matrices::inverse
