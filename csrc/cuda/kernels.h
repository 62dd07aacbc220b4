// What the .cu files export. They include no torch header, so they compile quickly and suit any release of torch.
#pragma once

#include "families.h"
#include "linalg/batch_plan.h"
#include "plan.h"
#include "reduce/row_plan.h"

namespace gradops::cuda {

// Starts one kernel on a cudaStream_t.
using Launcher = void (*)(const Plan&, void* stream);

#define GRADOPS_DECLARE_FAMILY(family) const RuleKernels<Launcher>* family();
#define GRADOPS_FAMILY_KERNELS(family) family(),
#define GRADOPS_DECLARE_PLATFORM(platform)                                                              \
  namespace platform {                                                                                  \
  GRADOPS_FOR_EACH_FAMILY(GRADOPS_DECLARE_FAMILY)                                                       \
  void launch(const linalg::Plan& plan, void* stream);                                                  \
  void launch(const reduce::Plan& plan, void* workspace, void* stream);                                 \
  inline void launch(const Plan& plan, KernelId id, void* stream) {                                     \
    static const RuleKernels<Launcher>* families[] = {GRADOPS_FOR_EACH_FAMILY(GRADOPS_FAMILY_KERNELS)}; \
    families[id.family][id.rule].at[precision_of(plan.output_type)][id.pass](plan, stream);             \
  }                                                                                                     \
  }
GRADOPS_DECLARE_PLATFORM(device)
GRADOPS_DECLARE_PLATFORM(simulated)
#undef GRADOPS_DECLARE_PLATFORM
#undef GRADOPS_FAMILY_KERNELS
#undef GRADOPS_DECLARE_FAMILY

}  // namespace gradops::cuda
