// The elementwise launches. The build makes one .cu file of them for each family of rules.
#pragma once

#include <algorithm>

#include "backends/cuda/kernels.h"
#include "backends/cuda/pointwise/packets.h"
#include "backends/cuda/pointwise/summing.h"

namespace gradops::backends::cuda::GRADOPS_PLATFORM {

template <class Thread> void start_pointwise(const PointwisePlan&, const PointwiseWork& work, const Stream& stream) {
  start<Thread>(work, {divide_up(work.walk.count, kBlockThreads)}, stream);
}

template <class Rule, rules::GradMask kMask, Precision kPrecision>
void launch_rule(const PointwisePlan& plan, const Stream& stream) {
  using F = RuleKernel<Rule, kMask, kPrecision>;
  using T = typename F::T;
  RuleCall call{plan};
  if constexpr (kPrecision != kernels::kInteger)
    std::ranges::copy(F::parameters_from(plan.parameters).at, call.parameters);
  if constexpr (rules::kOperands<Rule> > 1 && kMask != rules::kForward && kPrecision != kernels::kHalf) {
    if (plan.summed_outputs) {
      const SummingWork work = summing_work(call, stream);
      const int64_t blocks = divide_up(int64_t{work.kept.count} * work.team, kBlockThreads) * work.parts;
      start<SummingThread<F>>(work, {blocks, kBlockThreads, kJoiningBytes<T>}, stream);
      if (work.parts > 1) join_parts(work, kPrecision == kernels::kDouble, stream);
      return;
    }
  }
  StartWork packets = nullptr;
  if constexpr (kPrecision == kernels::kHalf) {
    packets = plan.output_types[0] == Type::kFloat16 ? start_pointwise<PacketThread<F, Float16>>
                                                     : start_pointwise<PacketThread<F, BFloat16>>;
  } else if constexpr (kPrecision != kernels::kInteger) {
    if (plan.output_types[0] == kTypeOf<T>) packets = start_pointwise<PacketThread<F, T>>;
  }
  start_pieces(call, stream, packets, start_pointwise<QuadThread<F>>);
}

struct Launchers {
  using Kernel = Launcher;
  template <class Rule, rules::GradMask kMask, Precision kPrecision> static constexpr Kernel make() {
    return launch_rule<Rule, kMask, kPrecision>;
  }
};

}  // namespace gradops::backends::cuda::GRADOPS_PLATFORM

#define GRADOPS_DEFINE_FAMILY(family)                                           \
  gradops::kernels::pointwise::FamilyKernels<gradops::backends::cuda::Launcher> \
  gradops::backends::cuda::GRADOPS_PLATFORM::family() {                         \
    return pointwise::kernels_of_family<Launchers>(rules::family{});            \
  }
