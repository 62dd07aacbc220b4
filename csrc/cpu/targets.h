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
  // Takes over the whole plan, if set. Only the tests' CUDA simulator does.
  void (*run)(const Plan&, KernelId) = nullptr;
};

// The targets that this CPU can run, the fastest first.
const std::vector<Target>& available_targets();
const Target& current_target();
void use_target(const std::string& name);

}  // namespace gradops::cpu
