// The launches. The build makes one .cu file of them for each family of rules.
#pragma once

#include "backends/cuda/kernels.h"
#include "backends/cuda/threads.h"

namespace gradops::backends::cuda::GRADOPS_PLATFORM {

template <class Thread> void start_dense(const DenseWork& work, void* stream) {
  start<Thread>(work, blocks_for(work.count, Thread::kElements), stream);
}

template <class Rule, rules::Pass kPass, Precision kPrecision>
void launch_rule(const PointwisePlan& plan, void* stream) {
  using T = ComputedType<kPrecision>;
  if constexpr (kPrecision != kernels::kInteger) {
    if (const std::optional<DenseWork> work = dense_work(plan)) {
      if constexpr (kPrecision == kernels::kHalf) {
        return plan.output_type == Type::kFloat16
                   ? start_dense<DenseThread<Rule, kPass, kPrecision, Float16>>(*work, stream)
                   : start_dense<DenseThread<Rule, kPass, kPrecision, BFloat16>>(*work, stream);
      } else if (plan.output_type == kTypeOf<T>) {
        return start_dense<DenseThread<Rule, kPass, kPrecision, T>>(*work, stream);
      }
    }
  }
  start<StridedThread<Rule, kPass, kPrecision>>(RuleWork(plan), blocks_for(plan.count, kStridedElements), stream);
}

struct Launchers {
  using Kernel = Launcher;
  template <class Rule, rules::Pass kPass, Precision kPrecision> static constexpr Kernel make() {
    return launch_rule<Rule, kPass, kPrecision>;
  }
};

}  // namespace gradops::backends::cuda::GRADOPS_PLATFORM

#define GRADOPS_DEFINE_FAMILY(family)                                      \
  const gradops::backends::RuleKernels<gradops::backends::cuda::Launcher>* \
  gradops::backends::cuda::GRADOPS_PLATFORM::family() {                    \
    return pointwise::kernels_of_family<Launchers>(rules::family{});       \
  }
