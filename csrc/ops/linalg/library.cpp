// The table of matrix primitives, and their registration.
#include "ops/library.h"

#include "ops/linalg/derivatives.h"
#include "ops/linalg/functions.h"
#include "ops/linalg/large.h"
#include "ops/registration.h"

namespace gradops::ops {
namespace matrices {
namespace {

// In the order of Algorithm. Never freed: graphs that outlive the statics still point here.
std::vector<Routine>& routines() {
  using enum Algorithm;
  constexpr Routine::Input a{"a", "nn"}, lu{"lu", "nn"}, pivots{"pivots", "n1"}, grad{"grad", "nn"};
  constexpr const char *singular = "is singular: its LU factors have a zero at the pivot",
                       *indefinite = "is not positive definite: it fails at the leading minor of order";
  static auto* table = new std::vector<Routine>{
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
      {kCrossBackward, "_cross_backward", {{"grad", "31"}, {"x", "31"}, {"y", "31"}}, {"31", "31"}},
  };
  return *table;
}

void define(torch::Library& library, Routine& routine) {
  std::vector<const char*> inputs;
  for (const Routine::Input& input : routine.inputs) inputs.push_back(input.name);
  const auto add = [&](const std::string& name, bool may_wait) {
    return &define_primitive(library,
                             {name, inputs, "str title", routine.outputs.size(), routine.derivatives, may_wait},
                             [&](Stack& stack) { compute(routine, stack); });
  };
  const bool may_wait = routine.failure || routine.algorithm == Algorithm::kCofactors;
  routine.primitive = add(routine.name, may_wait);
  if (may_wait) routine.without_waiting = add(std::string(routine.name) + "_ex", false);
}

}  // namespace

// The host reads `info` to check it, and asks whether a large matrix is singular to find its cofactors.
Tensors call(Algorithm algorithm, const Tensors& inputs, const std::string& title) {
  const Routine& routine = routines()[static_cast<int>(algorithm)];
  const bool waits = algorithm == Algorithm::kCofactors ? !is_small(inputs[0]) : !title.empty();
  return (routine.without_waiting && !waits ? routine.without_waiting : routine.primitive)->call(inputs, title);
}

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  for (Routine& routine : routines()) define(library, routine);
  for (const Composite& function : public_functions())
    define_composite(library, function.name, function.signature, function.function);
}

}  // namespace matrices

std::vector<std::string> matrix_op_names() {
  std::vector<std::string> names;
  for (const matrices::Routine& routine : matrices::routines()) {
    names.push_back(routine.primitive->name);
    if (routine.without_waiting) names.push_back(routine.without_waiting->name);
  }
  return names;
}

}  // namespace gradops::ops
