// The choice of an instruction set.
#pragma once

#include <string>
#include <vector>

#include "cpu/kernels.h"

namespace gradops::cpu {

struct Target {
  std::string name;
  std::vector<const RuleKernels<Kernel>*> families;
  HalfConversions float16, bfloat16;
  void (*run_matrices)(const linalg::Plan&, int64_t begin, int64_t end);
  void (*run_rows)(const reduce::Plan&, const RowSchedule&, int64_t begin, int64_t end);
  // Only the tests' CUDA simulator has these, which take over a whole plan.
  void (*simulate)(const Plan&, KernelId) = nullptr;
  void (*simulate_matrices)(const linalg::Plan&) = nullptr;
  void (*simulate_rows)(const reduce::Plan&) = nullptr;
};

// The targets that this CPU can run, the fastest first.
const std::vector<Target>& available_targets();
const Target& current_target();
void use_target(const std::string& name);

}  // namespace gradops::cpu
