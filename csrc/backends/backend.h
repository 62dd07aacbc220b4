// What the ops ask of a back end.
#pragma once

#include "kernels/pointwise/plan.h"

// Only declared, so that a change to them does not compile the elementwise kernels again.
namespace gradops::kernels::rows {
struct RowPlan;
}
namespace gradops::kernels::pairs {
struct PairPlan;
}
namespace gradops::kernels::matrices {
struct MatrixPlan;
}
namespace gradops::kernels::loops {
struct LoopPlan;
struct RepeatPlan;
}  // namespace gradops::kernels::loops

namespace gradops::backends {

namespace pointwise = kernels::pointwise;
namespace rows = kernels::rows;
namespace matrices = kernels::matrices;
using kernels::Type, kernels::kTypeOf, kernels::size_of, kernels::with_element;
using kernels::loops::LoopPlan, kernels::loops::RepeatPlan;
using kernels::matrices::MatrixPlan;
using kernels::pairs::PairPlan;
using kernels::pointwise::Input, kernels::pointwise::PointwisePlan, kernels::pointwise::RuleKernels;
using kernels::rows::RowPlan;

// One that takes over whole plans on host memory, in place of the CPU's loops.
struct HostBackend {
  void (*run_pointwise)(const PointwisePlan&);
  void (*run_matrices)(const MatrixPlan&);
  void (*run_rows)(const RowPlan&);
  void (*run_pairs)(const PairPlan&);
  void (*run_repeats)(const RepeatPlan&);
};

}  // namespace gradops::backends
