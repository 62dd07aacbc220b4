// The work of one CUDA thread, as host-callable functions. T is the type that it computes in.
#pragma once

#include "backends/cuda/platform.h"

namespace gradops::backends::cuda::GRADOPS_PLATFORM {

using kernels::Precision;

template <Precision kPrecision>
using ComputedType =
    std::conditional_t<kPrecision == kernels::kInteger, int64_t, typename pointwise::NumberFor<kPrecision>::Element>;

template <class T> constexpr bool kIsHalf = std::is_same_v<T, Float16> || std::is_same_v<T, BFloat16>;

template <class To, class From> GRADOPS_INLINE To convert(From x) {
  if constexpr (kIsHalf<To> || kIsHalf<From>) {
    return static_cast<To>(static_cast<float>(x));
  } else {
    return static_cast<To>(x);
  }
}

template <class Rule, rules::Pass kPass, Precision kPrecision, class T>
GRADOPS_INLINE void evaluate(const T* inputs, const double* parameters, T* outputs) {
  if constexpr (std::is_integral_v<T>) {
    outputs[0] = Rule::integer(inputs[0], inputs[1]);
  } else {
    using V = pointwise::NumberFor<kPrecision>;
    const V numbers[] = {rules::parameter<Rule, V>(parameters, 0), rules::parameter<Rule, V>(parameters, 1)};
    V in[rules::kInputs<Rule, kPass>], out[rules::kOutputs<kPass>];
    GRADOPS_UNROLL
    for (int k = 0; k < rules::kInputs<Rule, kPass>; ++k) in[k] = V::load(inputs + k);
    rules::evaluate<Rule, kPass>(in, numbers, out);
    GRADOPS_UNROLL
    for (int k = 0; k < rules::kOutputs<kPass>; ++k) out[k].store(outputs + k);
  }
}

// Each thread takes one packet of every tensor.
template <class Rule, rules::Pass kPass, Precision kPrecision, class Element> struct DenseThread {
  using T = ComputedType<kPrecision>;
  static constexpr int kElements = kPacketBytes / sizeof(Element);
  static constexpr int kInputs = rules::kInputs<Rule, kPass>, kOutputs = rules::kOutputs<kPass>;

  struct alignas(kPacketBytes) Packet {
    Element at[kElements];
  };

  GRADOPS_INLINE static void run(const DenseWork& work, unsigned block, unsigned thread) {
    const int64_t first = (int64_t{block} * kBlockThreads + thread) * kElements, left = work.count - first;
    if (left <= 0) return;
    T inputs[kElements][kInputs];
    if (left >= kElements && !work.has_constant) {  // the usual case, in which nothing stands between the loads
      read</*kUsual=*/true>(work, first, kElements, inputs);
    } else {
      read</*kUsual=*/false>(work, first, left, inputs);
    }
    Packet out[kOutputs];
    GRADOPS_UNROLL
    for (int i = 0; i < kElements; ++i) {
      T outputs[kOutputs];
      evaluate<Rule, kPass, kPrecision>(inputs[i], work.parameters, outputs);
      GRADOPS_UNROLL
      for (int k = 0; k < kOutputs; ++k) out[k].at[i] = convert<Element>(outputs[k]);
    }
    GRADOPS_UNROLL
    for (int k = 0; k < kOutputs; ++k) store(out[k], reinterpret_cast<Element*>(work.outputs[k]) + first, left);
  }

  template <bool kUsual>
  GRADOPS_INLINE static void read(const DenseWork& work, int64_t first, int64_t left, T (*inputs)[kInputs]) {
    Packet in[kInputs];
    GRADOPS_UNROLL
    for (int k = 0; k < kInputs; ++k) {
      const auto* from = reinterpret_cast<const Element*>(work.inputs[k]);
      in[k] = kUsual || !work.constant[k] ? load(from + first, left) : from ? load(from, 1) : Packet{};
    }
    GRADOPS_UNROLL
    for (int i = 0; i < kElements; ++i) {
      GRADOPS_UNROLL
      for (int k = 0; k < kInputs; ++k) {
        inputs[i][k] = kUsual || work.inputs[k] ? convert<T>(in[k].at[i]) : static_cast<T>(work.numbers[k]);
      }
    }
  }

  // A short packet is filled up with its first element.
  GRADOPS_INLINE static Packet load(const Element* from, int64_t left) {
    if (left >= kElements) {
      require_alignment(from);
      return *reinterpret_cast<const Packet*>(from);
    }
    Packet packet;
    GRADOPS_UNROLL
    for (int i = 0; i < kElements; ++i) packet.at[i] = from[i < left ? i : 0];
    return packet;
  }

  GRADOPS_INLINE static void store(const Packet& packet, Element* to, int64_t left) {
    if (left >= kElements) {
      require_alignment(to);
      *reinterpret_cast<Packet*>(to) = packet;
      return;
    }
    GRADOPS_UNROLL
    for (int i = 0; i < kElements; ++i) {
      if (i < left) to[i] = packet.at[i];
    }
  }
};

template <class T> GRADOPS_OUTLINE T load_any(const char* from, Type type) {
  return with_element<Float16, BFloat16>(
      type, [from]<class Element>(Element*) { return convert<T>(*reinterpret_cast<const Element*>(from)); });
}

template <class T> GRADOPS_OUTLINE void store_any(T x, char* to, Type type) {
  with_element<Float16, BFloat16>(
      type, [=]<class Element>(Element*) { *reinterpret_cast<Element*>(to) = convert<Element>(x); });
}

// The usual types are inline, so that a thread's loads overlap.
template <class T> GRADOPS_INLINE T load_element(const pointwise::Source& input, int64_t offset) {
  if (!input.data) return pointwise::number_of<T>(input);
  const char* from = input.data + offset;
  if (input.type == kTypeOf<T>) return *reinterpret_cast<const T*>(from);
  if constexpr (std::is_same_v<T, float>) {
    if (input.type == Type::kBFloat16) return convert<T>(*reinterpret_cast<const BFloat16*>(from));
    if (input.type == Type::kFloat16) return convert<T>(*reinterpret_cast<const Float16*>(from));
  }
  return load_any<T>(from, input.type);
}

template <class T> GRADOPS_INLINE void store_element(T x, char* to, Type type) {
  if (type != kTypeOf<T>) return store_any(x, to, type);
  *reinterpret_cast<T*>(to) = x;
}

// Adds the offsets of a position in the first kInputs inputs.
template <int kInputs, class Work> GRADOPS_INLINE void locate(const Work& work, int64_t position, int64_t* offsets) {
  GRADOPS_NO_UNROLL
  for (int d = 0; d < work.dims; ++d) {
    const int64_t outer =
        work.needs_64_bits ? position / work.sizes[d] : work.divisors[d].divide(static_cast<uint32_t>(position));
    const int64_t index = position - outer * work.sizes[d];
    GRADOPS_UNROLL
    for (int k = 0; k < kInputs; ++k) offsets[k] += index * work.strides[k][d];
    position = outer;
  }
}

// Any strides and types. Neighbouring threads take neighbouring outputs, so that their stores coalesce.
template <class Rule, rules::Pass kPass, Precision kPrecision> struct StridedThread {
  using T = ComputedType<kPrecision>;
  static constexpr int kInputs = rules::kInputs<Rule, kPass>, kOutputs = rules::kOutputs<kPass>;

  GRADOPS_INLINE static void run(const RuleWork& work, unsigned block, unsigned thread) {
    const int64_t first = int64_t{block} * kBlockThreads * kStridedElements + thread;
    if (first >= work.count) return;
    T inputs[kStridedElements][kInputs];
    int64_t first_offsets[kStridedElements];
    GRADOPS_UNROLL
    for (int i = 0; i < kStridedElements; ++i) {
      const int64_t position = first + i * kBlockThreads;
      int64_t offsets[kInputs] = {};
      locate<kInputs>(work, position < work.count ? position : first, offsets);
      GRADOPS_UNROLL
      for (int k = 0; k < kInputs; ++k) inputs[i][k] = load_element<T>(work.inputs[k], offsets[k]);
      first_offsets[i] = offsets[0];
    }
    GRADOPS_UNROLL
    for (int i = 0; i < kStridedElements; ++i) {
      const int64_t position = first + i * kBlockThreads;
      if (position >= work.count) return;
      T outputs[kOutputs];
      evaluate<Rule, kPass, kPrecision>(inputs[i], work.parameters, outputs);
      const bool scatters = kPass == rules::kForward && work.scatters;
      const int64_t offset = scatters ? first_offsets[i] : position * size_of(work.output_type);
      GRADOPS_UNROLL
      for (int k = 0; k < kOutputs; ++k) store_element(outputs[k], work.outputs[k] + offset, work.output_type);
    }
  }
};

}  // namespace gradops::backends::cuda::GRADOPS_PLATFORM
