// The table of the private reductions, and their registration.
#include "ops/library.h"

#include "ops/reduce/functions.h"
#include "ops/reduce/routine.h"
#include "ops/registration.h"

namespace gradops::ops {
namespace reductions {
namespace {

// In the order of Algorithm. Never freed: graphs that outlive the statics still point here.
std::vector<Routine>& routines() {
  using enum Algorithm;
  using enum Routine::Shapes;
  static auto* table = new std::vector<Routine>{
      {kNorm, "_norm", {"x"}, kRowsToNumber, 1, &kOfNorm},
      {kNormBackward, "_norm_backward", {"x", "grad"}, kRowsAndNumberToRows, 1},
      {kNormalize, "_normalize", {"x"}, kRowsToRows, 1, &kOfNormalize},
      {kNormalizeBackward, "_normalize_backward", {"x", "grad"}, kRowsToRows, 1},
      {kLogsumexp, "_logsumexp", {"x"}, kRowsToNumber, 1, &kOfLogsumexp},
      {kLogsumexpBackward, "_logsumexp_backward", {"x", "grad"}, kRowsAndNumberToRows, 1},
      {kSoftmax, "_logsumexp_slope", {"x"}, kRowsToRows, 1, &kOfSoftmax},
      {kAngle, "_angle_between", {"u", "v"}, kRowsToNumber, 1, &kOfAngle},
      {kAngleBackward, "_angle_between_backward", {"u", "v", "grad"}, kRowsAndNumberToRows, 2},
      {kAngleSlope, "_angle_between_slope", {"u", "v"}, kRowsToRows, 1, &kOfAngleSlope},
  };
  return *table;
}

}  // namespace

Tensors call(Algorithm algorithm, const Tensors& inputs, const IValue& dims) {
  return routines()[static_cast<int>(algorithm)].primitive->call(inputs, dims);
}

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  for (Routine& routine : routines()) {
    routine.primitive = &define_primitive(
        library, {routine.name, routine.inputs, "int[] dims", routine.output_count, routine.derivatives},
        [&](Stack& stack) { compute(routine, stack); });
  }
  for (const Composite& function : public_functions()) {
    define_composite(library, function.name, function.signature, function.function);
  }
}

}  // namespace reductions

std::vector<std::string> reduction_op_names() {
  std::vector<std::string> names;
  for (const reductions::Routine& routine : reductions::routines()) names.emplace_back(routine.name);
  return names;
}

}  // namespace gradops::ops
