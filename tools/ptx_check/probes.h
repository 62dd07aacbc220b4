// A probe takes one element through one pass of a rule, in one precision.
#pragma once

#include <vector>

#include "kernels/pointwise/plan.h"

namespace gradops::ptx_check {

struct Probe {
  void (*run)(const void* inputs, const double* parameters, void* outputs);
  const rules::Info* info;
  int rule, grad_mask, precision, input_count, output_count;
  bool stands_alone;
};

// The C++ compiler's probes of one family.
std::vector<Probe> cpu_probes();

}  // namespace gradops::ptx_check
