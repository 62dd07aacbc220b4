// Several rules in one pass over memory: a graph, or a part of one, as the back ends run it.
#pragma once

#include "rules/evaluate.h"

namespace gradops::kernels::pointwise {

// Where a kernel is in a back end's table. The rules are numbered through all families.
struct KernelId {
  uint8_t rule, grad_mask;
};

// Its steps read and write numbered slots. It is small enough to be the argument of a CUDA kernel.
struct Program {
  // The second derivative of an LSTM cell has 12 inputs and 7 outputs. The steps fill the rest of the 4 KB.
  static constexpr int kMostInputs = 16, kMostOutputs = 8, kMostTemporaries = 23, kMostConstants = 32, kMostSteps = 168;
  // The slots are the inputs, the outputs, the temporaries and the constants, in this order.
  static constexpr int kFirstOutput = kMostInputs, kFirstTemporary = kFirstOutput + kMostOutputs,
                       kFirstConstant = kFirstTemporary + kMostTemporaries, kSlots = kFirstConstant + kMostConstants;
  static constexpr uint8_t kNone = 255;
  static constexpr int kCostOfCall = 8;  // in instructions: about that of tanh on the CPU

  // A step is one of the instructions in instructions.h, or calls a rule's kernel. An instruction computes in the
  // accumulator, a set of registers that holds one of its inputs before and its result after.
  struct Step {
    uint8_t opcode;   // kNone for a call
    KernelId kernel;  // of a call. It has one output
    // An instruction has the accumulator's input first, which is kNone if it is the result of the step before.
    uint8_t inputs[rules::kMostInputs];
    uint8_t output;      // kNone if only the next instruction reads the result
    uint8_t parameters;  // of a call: the place of the first in `constants`
  };

  int step_count, constant_count;
  int cost;  // of an element, in instructions
  Step steps[kMostSteps];
  double constants[kMostConstants + 1];  // every call reads two parameters
};

}  // namespace gradops::kernels::pointwise
