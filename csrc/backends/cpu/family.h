// The inner loops. The build compiles them once for each family of rules and each instruction set.
#pragma once

#include <algorithm>

#include "backends/cpu/halves.h"

namespace gradops::backends::cpu::GRADOPS_TARGET {

template <class Rule, rules::Pass kPass, class V> void float_loop(const Span& shared) {
  using T = typename V::Element;
  static_assert(kGroup % V::lanes == 0);
  constexpr int inputs = rules::kInputs<Rule, kPass>, outputs = rules::kOutputs<kPass>;
  constexpr int64_t size = V::is_for_halves ? 2 : sizeof(T);
  const Span span = shared;  // a local copy, which the stores cannot alias
  const V parameters[] = {rules::parameter<Rule, V>(span.parameters, 0), rules::parameter<Rule, V>(span.parameters, 1)};
  constexpr int parts = V::lanes > kRowUnit && !V::is_for_halves ? V::lanes / kRowUnit : 1;
  constexpr int part_lanes = V::lanes / parts, part_registers = std::extent_v<decltype(V::r)> / parts;
  const char* from[inputs];
  int64_t steps[inputs], left_in_row = span.row_length;
#pragma GCC unroll 4
  for (int k = 0; k < inputs; ++k) {
    from[k] = static_cast<const char*>(span.inputs[k]);
    steps[k] = span.advances[k] ? part_lanes * size : 0;
  }
  for (int64_t i = 0; i < span.count; i += V::lanes) {
    V in[inputs] = {}, out[outputs];
#pragma GCC unroll 2
    for (int part = 0; part < parts; ++part) {
#pragma GCC unroll 4
      for (int k = 0; k < inputs; ++k) {
        if constexpr (V::is_for_halves) {
          in[k] = steps[k] ? load_halves(from[k], span.is_bfloat16) : V::load(reinterpret_cast<const T*>(from[k]));
        } else {
          const auto loaded = math::Number<T, part_registers>::load(reinterpret_cast<const T*>(from[k]));
#pragma GCC unroll 4
          for (int r = 0; r < part_registers; ++r) in[k].r[part * part_registers + r] = loaded.r[r];
        }
        from[k] += steps[k];
      }
      if (!V::is_for_halves && (left_in_row -= part_lanes) == 0) [[unlikely]] {
        left_in_row = shared.row_length;
#pragma GCC unroll 4
        for (int k = 0; k < inputs; ++k) from[k] += shared.gaps[k];
      }
    }
    rules::evaluate<Rule, kPass>(in, parameters, out);
#pragma GCC unroll 3
    for (int k = 0; k < outputs; ++k) {
      if constexpr (V::is_for_halves) {
        store_halves(out[k], static_cast<char*>(span.outputs[k]) + i * size, span.is_bfloat16);
      } else {
        out[k].store(static_cast<T*>(span.outputs[k]) + i);
      }
    }
  }
}

template <class Rule> void integer_loop(const Span& span) {
  const auto *x = static_cast<const int64_t*>(span.inputs[0]), *y = static_cast<const int64_t*>(span.inputs[1]);
  auto* out = static_cast<int64_t*>(span.outputs[0]);
  for (int64_t i = 0; i < span.count; ++i) out[i] = Rule::integer(x[i * span.advances[0]], y[i * span.advances[1]]);
}

// A short backward pass with a `far_slope` keeps its operands alive for that. With four registers a number, AVX2 would
// spend a third of its time on spilling them.
template <class Rule>
constexpr bool kHasShortSlope =
    rules::kIsAlgebraic<Rule> ||
    (rules::kOperands<Rule> > 1 && Rule::info.has_half_kernels && !requires { Rule::has_long_slope; });

struct Loops {
  using Kernel = cpu::Kernel;
  template <class Rule, rules::Pass kPass, kernels::Precision kPrecision> static constexpr Kernel make() {
    if constexpr (kPrecision == kernels::kInteger) {
      return integer_loop<Rule>;
    } else if constexpr (kPass != rules::kForward && kPrecision != kernels::kHalf && kHasShortSlope<Rule>) {
      using T = typename pointwise::NumberFor<kPrecision>::Element;
      return float_loop<Rule, kPass, math::Number<T, std::min(math::kRegistersPerNumber, 2)>>;
    } else {
      return float_loop<Rule, kPass, pointwise::NumberFor<kPrecision>>;
    }
  }
};

}  // namespace gradops::backends::cpu::GRADOPS_TARGET

#define GRADOPS_DEFINE_FAMILY(family)                                   \
  const gradops::backends::RuleKernels<gradops::backends::cpu::Kernel>* \
  gradops::backends::cpu::GRADOPS_TARGET::family() {                    \
    return pointwise::kernels_of_family<Loops>(rules::family{});        \
  }
