// The inner loops. The build compiles them once for each family of rules and each instruction set.
#pragma once

#include "backends/cpu/kernels.h"

namespace gradops::backends::cpu::GRADOPS_TARGET {

template <class Rule, rules::Pass kPass, class T> void float_loop(const Span& shared) {
  using V = math::Number<T>;
  static_assert(kGroup % V::lanes == 0);
  constexpr int inputs = rules::kInputs<Rule, kPass>, outputs = rules::kOutputs<kPass>;
  const Span span = shared;  // a local copy, which the stores cannot alias
  const V parameters[] = {span.parameters[0], span.parameters[1]};
  const T* from[inputs];
  int64_t steps[inputs];
#pragma GCC unroll 4
  for (int k = 0; k < inputs; ++k) {
    from[k] = static_cast<const T*>(span.inputs[k]);
    steps[k] = span.advances[k] ? V::lanes : 0;
  }
  for (int64_t i = 0; i < span.count; i += V::lanes) {
    V in[inputs], out[outputs];
#pragma GCC unroll 4
    for (int k = 0; k < inputs; ++k) {
      in[k] = V::load(from[k]);
      from[k] += steps[k];
    }
    rules::evaluate<Rule, kPass>(in, parameters, out);
#pragma GCC unroll 3
    for (int k = 0; k < outputs; ++k) out[k].store(static_cast<T*>(span.outputs[k]) + i);
  }
}

template <class Rule> void integer_loop(const Span& span) {
  const auto *x = static_cast<const int64_t*>(span.inputs[0]), *y = static_cast<const int64_t*>(span.inputs[1]);
  auto* out = static_cast<int64_t*>(span.outputs[0]);
  for (int64_t i = 0; i < span.count; ++i) out[i] = Rule::integer(x[i * span.advances[0]], y[i * span.advances[1]]);
}

struct Loops {
  using Kernel = cpu::Kernel;
  template <class Rule, rules::Pass kPass, class T> static constexpr Kernel make() {
    if constexpr (std::is_integral_v<T>) {
      return integer_loop<Rule>;
    } else {
      return float_loop<Rule, kPass, T>;
    }
  }
};

}  // namespace gradops::backends::cpu::GRADOPS_TARGET

#define GRADOPS_DEFINE_FAMILY(family)                                   \
  const gradops::backends::RuleKernels<gradops::backends::cpu::Kernel>* \
  gradops::backends::cpu::GRADOPS_TARGET::family() {                    \
    return pointwise::kernels_of_family<Loops>(rules::family{});        \
  }
