// The launches. The build makes one .cu file of them for each family of rules.
#pragma once

#include "backends/cuda/kernels.h"
#include "backends/cuda/threads.h"

namespace gradops::backends::cuda::GRADOPS_PLATFORM {

template <class Thread> void start_dense(const DenseWork& work, void* stream) {
  start<Thread>(work, blocks_for(work.count, Thread::kElements), stream);
}

template <class Rule, rules::Pass kPass, class T> void launch_rule(const PointwisePlan& plan, void* stream) {
  if constexpr (!std::is_integral_v<T>) {
    if (const std::optional<DenseWork> work = dense_work(plan)) {
      if constexpr (std::is_same_v<T, float>) {
        if (plan.output_type == Type::kFloat16) return start_dense<DenseThread<Rule, kPass, T, Float16>>(*work, stream);
        if (plan.output_type == Type::kBFloat16)
          return start_dense<DenseThread<Rule, kPass, T, BFloat16>>(*work, stream);
      }
      return start_dense<DenseThread<Rule, kPass, T, T>>(*work, stream);
    }
  }
  start<StridedThread<Rule, kPass, T>>(strided_work(plan), blocks_for(plan.count, kStridedElements), stream);
}

struct Launchers {
  using Kernel = Launcher;
  template <class Rule, rules::Pass kPass, class T> static constexpr Kernel make() {
    return launch_rule<Rule, kPass, T>;
  }
};

}  // namespace gradops::backends::cuda::GRADOPS_PLATFORM

#define GRADOPS_DEFINE_FAMILY(family)                                      \
  const gradops::backends::RuleKernels<gradops::backends::cuda::Launcher>* \
  gradops::backends::cuda::GRADOPS_PLATFORM::family() {                    \
    return pointwise::kernels_of_family<Launchers>(rules::family{});       \
  }
