// The inner loops. The build compiles them once for each family of rules and each instruction set.
#pragma once

#include <algorithm>

#include "backends/cpu/halves.h"

namespace gradops::backends::cpu::GRADOPS_TARGET {

// Where the inputs of one number lie. It comes in parts, since a row may end within it.
template <class V, int kInputs> struct Places {
  using T = typename V::Element;
  static constexpr int kParts = V::lanes > kRowUnit && !V::is_for_halves ? V::lanes / kRowUnit : 1;

  GRADOPS_INLINE V operator[](int k) const {
    if constexpr (V::is_for_halves) {
      if (has_halves[k]) return load_halves(unknown(at[k][0]), is_bfloat16);
    }
    constexpr int registers = std::extent_v<decltype(V::r)> / kParts;
    V x;
#pragma GCC unroll 2
    for (int part = 0; part < kParts; ++part) {
      const auto loaded = math::Number<T, registers>::load(reinterpret_cast<const T*>(unknown(at[k][part])));
#pragma GCC unroll 4
      for (int r = 0; r < registers; ++r) x.r[part * registers + r] = loaded.r[r];
    }
    return x;
  }

  // Otherwise the compiler would keep what it has read before, on the stack.
  GRADOPS_INLINE static const char* unknown(const char* address) {
    asm volatile("" : "+r"(address));
    return address;
  }

  bool is_bfloat16, has_halves[kInputs];
  const char* at[kInputs][kParts];
};

template <class Rule, rules::GradMask kMask, class V, bool kFetchesAhead = false> void float_loop(const Span& shared) {
  using T = typename V::Element;
  static_assert(kGroup % V::lanes == 0);
  constexpr int inputs = rules::kInputs<Rule, kMask>, outputs = rules::kOutputs<kMask>;
  const Span span = shared;  // a local copy, which the stores cannot alias
  const int64_t size = V::is_for_halves && kernels::is_half(span.type) ? 2 : sizeof(T);
  const V parameters[] = {rules::parameter<Rule, V>(span.parameters, 0), rules::parameter<Rule, V>(span.parameters, 1)};
  Places<V, inputs> in{span.type == Type::kBFloat16};
  constexpr int parts = in.kParts, part_lanes = V::lanes / parts;
  const char* from[inputs];
  int64_t steps[inputs], left_in_row = span.row_length;
#pragma GCC unroll 4
  for (int k = 0; k < inputs; ++k) {
    from[k] = static_cast<const char*>(span.inputs[k]);
    steps[k] = span.advances[k] ? part_lanes * size : 0;
    in.has_halves[k] = span.advances[k] && size == 2;
  }
  for (int64_t i = 0; i < span.count; i += V::lanes) {
    V out[outputs];
#pragma GCC unroll 2
    for (int part = 0; part < parts; ++part) {
#pragma GCC unroll 4
      for (int k = 0; k < inputs; ++k) {
        if constexpr (kFetchesAhead) fetch_ahead<part_lanes * sizeof(T)>(from[k]);
        in.at[k][part] = from[k], from[k] += steps[k];
      }
      if (!V::is_for_halves && (left_in_row -= part_lanes) == 0) [[unlikely]] {
        left_in_row = shared.row_length;
#pragma GCC unroll 4
        for (int k = 0; k < inputs; ++k) from[k] += shared.gaps[k];
      }
    }
    rules::evaluate<Rule, kMask>(in, parameters, out);
#pragma GCC unroll 3
    for (int k = 0; k < outputs; ++k) {
      if constexpr (V::is_for_halves) {
        if (size == 2) {
          store_halves(out[k], static_cast<char*>(span.outputs[k]) + i * 2, in.is_bfloat16);
          continue;
        }
      }
      if constexpr (kFetchesAhead) fetch_ahead<sizeof(V)>(static_cast<T*>(span.outputs[k]) + i);
      out[k].store(static_cast<T*>(span.outputs[k]) + i);
    }
  }
}

// For rows of any length. The last register of a row overlaps the one before. It is computed first, since an output may
// overwrite an input.
template <class Rule, rules::GradMask kMask, class T, bool kFetchesAhead>
GRADOPS_OUTLINE void row_loop(const Span& shared) {
  using V = math::Number<T, 1>;
  constexpr int inputs = rules::kInputs<Rule, kMask>, outputs = rules::kOutputs<kMask>;
  const Span span = shared;
  const V parameters[] = {rules::parameter<Rule, V>(span.parameters, 0), rules::parameter<Rule, V>(span.parameters, 1)};
  const char* rows[inputs];
  int64_t steps[inputs];
  GRADOPS_ALWAYS_UNROLL
  for (int k = 0; k < inputs; ++k) {
    rows[k] = static_cast<const char*>(span.inputs[k]), steps[k] = span.advances[k] ? sizeof(T) : 0;
  }
  const auto evaluate = [&](int64_t i, V* out) GRADOPS_LAMBDA {
    V in[inputs];
    GRADOPS_ALWAYS_UNROLL
    for (int k = 0; k < inputs; ++k) {
      if constexpr (kFetchesAhead) fetch_ahead<sizeof(V)>(rows[k] + i * steps[k]);
      in[k] = V::load(reinterpret_cast<const T*>(rows[k] + i * steps[k]));
    }
    rules::evaluate<Rule, kMask>(in, parameters, out);
  };
  const auto store = [&](int64_t i, const V* out) GRADOPS_LAMBDA {
    GRADOPS_ALWAYS_UNROLL
    for (int k = 0; k < outputs; ++k) {
      if constexpr (kFetchesAhead) fetch_ahead<sizeof(V)>(static_cast<T*>(span.outputs[k]) + i);
      out[k].store(static_cast<T*>(span.outputs[k]) + i);
    }
  };
  const int64_t last = span.row_length - V::lanes;
  for (int64_t start = 0; start < span.count; start += span.row_length) {
    V out[outputs], at_last[outputs];
    evaluate(last, at_last);
    for (int64_t i = 0; i < last; i += V::lanes) evaluate(i, out), store(start + i, out);
    store(start + last, at_last);
    GRADOPS_ALWAYS_UNROLL
    for (int k = 0; k < inputs; ++k) rows[k] += span.row_length * steps[k] + span.gaps[k];
  }
}

// Beside so few instructions, copying rows into a buffer or waiting for memory would be most of the time.
template <class Rule, rules::GradMask kMask, class V> void light_loop(const Span& span) {
  using T = typename V::Element;
  if (span.row_length % kRowUnit == 0 && span.count % kGroup == 0) {
    span.is_large ? float_loop<Rule, kMask, V, true>(span) : float_loop<Rule, kMask, V, false>(span);
  } else {
    span.is_large ? row_loop<Rule, kMask, T, true>(span) : row_loop<Rule, kMask, T, false>(span);
  }
}

template <class Rule> void integer_loop(const Span& span) {
  const auto *x = static_cast<const int64_t*>(span.inputs[0]), *y = static_cast<const int64_t*>(span.inputs[1]);
  auto* out = static_cast<int64_t*>(span.outputs[0]);
  for (int64_t i = 0; i < span.count; ++i) out[i] = Rule::integer(x[i * span.advances[0]], y[i * span.advances[1]]);
}

template <bool kIsLight> struct Loops {
  using Kernel = cpu::Kernel;
  template <class Rule, rules::GradMask kMask, kernels::Precision kPrecision> static constexpr Kernel make() {
    if constexpr (kPrecision == kernels::kInteger) {
      return integer_loop<Rule>;
    } else if constexpr (kPrecision == kernels::kHalf) {
      return float_loop<Rule, kMask, pointwise::NumberFor<kPrecision>>;
    } else {
      using T = typename pointwise::NumberFor<kPrecision>::Element;
      constexpr bool is_crowded = kMask != rules::kForward && Rule::info.crowds_registers;
      constexpr int registers = sizeof(T) == 8 ? math::kMostRegistersPerNumber : math::kRegistersPerNumber;
      using V = math::Number<T, is_crowded ? std::min(registers, 2) : registers>;
      if constexpr (kIsLight) {
        return light_loop<Rule, kMask, V>;
      } else {
        return float_loop<Rule, kMask, V>;
      }
    }
  }
};

}  // namespace gradops::backends::cpu::GRADOPS_TARGET

#define GRADOPS_DEFINE_FAMILY(family)                                                            \
  gradops::kernels::pointwise::FamilyKernels<gradops::backends::cpu::Kernel>                     \
  gradops::backends::cpu::GRADOPS_TARGET::family() {                                             \
    return pointwise::kernels_of_family<Loops<rules::kIsLight<rules::family>>>(rules::family{}); \
  }
