// The private reductions. Their tensors have one float type, and their outputs keep the reduced dimensions. They end in
// the list of those, counted from the end and in rising order, so that a batch dimension in front changes nothing.
#pragma once

#include "ops/primitive.h"
#include "reduce/row_plan.h"

namespace gradops::ops::reductions {

using reduce::Algorithm;

// One algorithm as an op.
struct Routine {
  Algorithm algorithm;
  const char* name;
  std::vector<const char*> inputs;  // in the order of their places in a plan
  enum Shapes { kRowsToNumber, kRowsToRows, kRowsAndNumberToRows } shapes;
  size_t output_count;
  const Derivatives* derivatives;
  const Primitive* primitive;
};

Tensors call(Algorithm algorithm, const Tensors& inputs, const IValue& dims);

void compute(const Routine&, Stack&);

extern const Derivatives kOfNorm, kOfNormalize, kOfLogsumexp, kOfSoftmax, kOfAngle, kOfAngleSlope;

}  // namespace gradops::ops::reductions
