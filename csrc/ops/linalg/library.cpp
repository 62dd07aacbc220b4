// The table of matrix primitives, and their registration.
#include "ops/library.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include "ops/linalg/derivatives.h"
#include "ops/linalg/functions.h"
#include "ops/linalg/large.h"
#include "ops/registration.h"

namespace gradops::ops {
namespace matrices {
namespace {

// In the order of Algorithm. Never freed: graphs that outlive the statics still point here.
std::vector<Primitive>& primitives() {
  using enum Algorithm;
  constexpr Primitive::Input a{"a", "nn"}, lu{"lu", "nn"}, pivots{"pivots", "n1"}, grad{"grad", "nn"};
  constexpr const char *singular = "is singular: its LU factors have a zero at the pivot",
                       *indefinite = "is not positive definite: it fails at the leading minor of order";
  static auto* table = new std::vector<Primitive>{
      {kFactor, "_lu", {a}, {"nn", "n1", "11"}, large::factor},
      {kInvert, "_inv", {a}, {"nn", "11"}, large::invert, &kOfInvert, singular},
      {kInvertBackward, "_inv_backward", {grad, {"inverse", "nn"}}, {"nn"}},
      {kSolve, "_solve", {a, {"b", "nk"}}, {"nk", "nn", "n1", "11"}, large::solve, &kOfSolve, singular},
      {kSolveBackward,
       "_solve_backward",
       {lu, pivots, {"grad", "nk"}, {"x", "nk"}},
       {"nn", "nk"},
       large::solve_backward},
      {kCholesky, "_cholesky", {a}, {"nn", "11"}, large::cholesky, &kOfCholesky, indefinite},
      {kCholeskyBackward, "_cholesky_backward", {grad, {"lower", "nn"}}, {"nn"}},
      {kDeterminant, "_det", {a, lu, pivots}, {"11"}, nullptr, &kOfDeterminant},
      {kLogDeterminant, "_slogdet", {a, lu, pivots}, {"11", "11"}, nullptr, &kOfLogDeterminant},
      {kCofactors, "_cofactors", {a, lu, pivots}, {"nn"}, large::cofactors, &kOfCofactors},
      {kInverseTranspose, "_inverse_transpose", {lu, pivots}, {"nn"}, large::inverse_transpose},
      {kTrace, "_trace", {{"x", "nk"}}, {"11"}, nullptr, &kOfTrace},
      {kCross, "_cross", {{"x", "31"}, {"y", "31"}}, {"31"}, nullptr, &kOfCross},
  };
  return *table;
}

void define(torch::Library& library, Primitive& primitive) {
  std::string schema = std::string(primitive.name) + "(";
  for (const Primitive::Input& input : primitive.inputs) schema += std::string("Tensor ") + input.name + ", ";
  schema += "str title) -> (Tensor";
  for (size_t k = 1; k < primitive.outputs.size(); ++k) schema += ", Tensor";
  library.def((schema + ")").c_str(), {at::Tag::pt2_compliant_tag});
  primitive.handle = find_handle(primitive.name);
  implement_on_devices(library, primitive.name, [&](c10::DispatchKeySet, Stack& stack) { compute(primitive, stack); });
  implement(library, primitive.name, c10::DispatchKey::Autograd,
            [&](c10::DispatchKeySet keys, Stack& stack) { differentiate(primitive, keys, stack); });
  implement(library, primitive.name, c10::DispatchKey::Batched,
            [&](c10::DispatchKeySet, Stack& stack) { batch(*primitive.handle, at::ScalarType::Undefined, stack); });
}

}  // namespace

Tensors tensors_of(Arguments values, size_t count) {
  Tensors tensors;
  for (size_t k = 0; k < count; ++k) tensors.push_back(values[k].toTensor());
  return tensors;
}

Tensors call(Algorithm algorithm, const Tensors& inputs, const std::string& title) {
  Stack stack(inputs.begin(), inputs.end());
  stack.emplace_back(title);
  primitives()[static_cast<int>(algorithm)].handle->callBoxed(stack);
  return tensors_of(stack, stack.size());
}

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  for (Primitive& primitive : primitives()) define(library, primitive);
  for (const Composite& function : public_functions())
    define_composite(library, function.name, function.signature, function.function);
}

}  // namespace matrices

std::vector<std::string> matrix_op_names() {
  std::vector<std::string> names;
  for (const matrices::Primitive& primitive : matrices::primitives()) names.emplace_back(primitive.name);
  return names;
}

}  // namespace gradops::ops
