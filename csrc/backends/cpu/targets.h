// The choice of an instruction set.
#pragma once

#include <string>
#include <vector>

#include "backends/cpu/kernels.h"
#include "backends/cpu/magnitudes.h"
#include "backends/cpu/products.h"

namespace gradops::backends::cpu {

struct Target {
  std::string name;
  std::vector<RuleKernels<Kernel>> rules;
  HalfConversions float16, bfloat16;
  RowCopies rows;
  Sums sums;
  void (*run_matrices)(const MatrixPlan&, int64_t begin, int64_t end);
  void (*run_rows)(const RowPlan&, const RowSchedule&, int64_t begin, int64_t end);
  void (*run_pairs)(const PairPlan&, int64_t begin, int64_t end);
  void (*run_instructions)(const Instructions&, bool is_double);
  void (*find_roots)(const RootTile&, bool is_double);
  FindMagnitude* has_magnitude;
  ListMagnitudes* list_magnitudes;
  Products products;
  const HostBackend* substitute = nullptr;  // if there is one, it runs the plans, and the members above are empty

  Kernel kernel(pointwise::KernelId id, kernels::Precision precision) const {
    return rules[id.rule].at(precision, id.grad_mask);
  }
};

// The targets that this CPU can run, the fastest first.
const std::vector<Target>& available_targets();
const Target& current_target();
// Whether its family has rules::kIsLight.
bool is_light(pointwise::KernelId id);
void use_target(const std::string& name);

// While the library loads: offers another back end after the instruction sets.
void add_target(const Target& target);

}  // namespace gradops::backends::cpu
