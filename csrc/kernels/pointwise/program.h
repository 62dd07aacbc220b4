// Several rules in one pass over memory: a higher derivative, as a list of steps.
#pragma once

#include "rules/evaluate.h"

namespace gradops::kernels::pointwise {

// Where a rule's kernels are in a back end's tables.
struct KernelId {
  uint8_t family, rule, grad_mask;
};

// A step reads and writes numbered slots. It is small enough to be the argument of a CUDA kernel.
struct Program {
  // Enough for the fourth derivative of one operand, and the third of two.
  static constexpr int kMostInputs = 8, kMostOutputs = 5, kMostTemporaries = 27, kMostConstants = 32, kMostSteps = 224;
  // The slots are the inputs, the outputs, the temporaries and the constants, in this order.
  static constexpr int kFirstOutput = kMostInputs, kFirstTemporary = kFirstOutput + kMostOutputs,
                       kFirstConstant = kFirstTemporary + kMostTemporaries, kSlots = kFirstConstant + kMostConstants;
  // Of a plan that has a program. More would not fit beside it in a CUDA kernel's arguments.
  static constexpr int kMostDims = 8;

  struct Step {
    KernelId kernel;  // a pass with one output
    uint8_t inputs[rules::kMostInputs], output;
    uint8_t parameters[rules::kMostParameters];  // their places in `constants`
  };

  int step_count, constant_count;
  int common_formula;  // its place in kCommonFormulas, or -1
  Step steps[kMostSteps];
  double constants[kMostConstants];
};

}  // namespace gradops::kernels::pointwise
