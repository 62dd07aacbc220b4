// What the .cu files export. They include no torch header, so they compile quickly and suit any release of torch.
#pragma once

#include "backends/backend.h"
#include "backends/cuda/grid.h"
#include "families.h"

namespace gradops::backends::cuda {

using Launcher = void (*)(const PointwisePlan&, const Stream&);
struct SummingWork;

#define GRADOPS_DECLARE_FAMILY(family) pointwise::FamilyKernels<Launcher> family();
#define GRADOPS_FAMILY_KERNELS(family) family(),
#define GRADOPS_DECLARE_PLATFORM(platform)                                                        \
  namespace platform {                                                                            \
  GRADOPS_FOR_EACH_FAMILY(GRADOPS_DECLARE_FAMILY)                                                 \
  void launch(const MatrixPlan& plan, const Stream& stream);                                      \
  void launch(const RowPlan& plan, const Stream& stream);                                         \
  void launch(const PairPlan& plan, const Stream& stream);                                        \
  void launch(const RepeatPlan& plan, const Stream& stream);                                      \
  void launch_program(const PointwisePlan& plan, const Stream& stream);                           \
  void join_parts(const SummingWork& work, bool is_double, const Stream& stream);                 \
  inline void launch(const PointwisePlan& plan, const Stream& stream) {                           \
    if (plan.program) return launch_program(plan, stream);                                        \
    static const auto all = pointwise::joined({GRADOPS_FOR_EACH_FAMILY(GRADOPS_FAMILY_KERNELS)}); \
    all[plan.kernel.rule].at(plan.precision, plan.kernel.grad_mask)(plan, stream);                \
  }                                                                                               \
  }
GRADOPS_DECLARE_PLATFORM(device)
GRADOPS_DECLARE_PLATFORM(simulated)
#undef GRADOPS_DECLARE_PLATFORM
#undef GRADOPS_FAMILY_KERNELS
#undef GRADOPS_DECLARE_FAMILY

}  // namespace gradops::backends::cuda
