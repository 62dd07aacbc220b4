// A scan or a search for roots, reduced to programs, pointers and strides. A *lane* is one entry of a state or a root.
#pragma once

#include <vector>

#include "kernels/pointwise/program.h"
#include "kernels/types.h"

namespace gradops::kernels::loops {

using pointwise::Program;

// Programs that read and write numbered *values*, each of which has an entry for each lane and each time.
struct LoopPrograms {
  struct Part {
    const Program* program;
    std::vector<int> inputs, outputs;
  };

  // Only `within` has to take one time after another.
  std::vector<Part> before, within, after;
  // For each state k, the value k holds it before a step, and next[k] after. For a root they are x and f(x).
  std::vector<int> next;
  int value_count;
};

// For the CPU, which runs all parts on a tile of lanes and times while that is in its cache.
struct LoopPlan {
  struct Operand {
    int value;
    char* data;  // null for a number
    Type type;
    double number;
    int64_t time_stride;           // in bytes, like the next
    std::vector<int64_t> strides;  // for each of `sizes`
  };

  const LoopPrograms* programs;
  Precision precision;
  bool finds_root;  // the first two inputs are then the bounds, and the root is the last state
  bool is_reversed;
  int64_t length;
  std::vector<int64_t> sizes;  // of the lanes, from the one that varies fastest
  std::vector<Operand> inputs;
  std::vector<Operand> lasts, stacks, sums;  // the outputs: a state at the end, a value at each time, and its sum
};

// For a GPU, which runs one program again and again. Every tensor is dense in the lanes, and has the type that the
// program computes in. A state is an output, and an input that lags one step behind it.
struct RepeatPlan {
  struct Operand {
    char* data;  // null for a number
    int64_t advance;
    double number;
  };

  Program program;
  Precision precision;
  bool finds_root;
  int input_count, output_count;
  int64_t lanes, length;
  Operand inputs[Program::kMostInputs], outputs[Program::kMostOutputs], bounds[2];
  int unknown;  // the input that is x, or their count if the program does not read it
};

}  // namespace gradops::kernels::loops
