// One thread's work on an elementwise plan. Kernels take contiguous rows of their own type. Anything else passes
// through buffers, so every element meets the same arithmetic, whatever its position, stride or thread.
#pragma once

#include <cstring>
#include <memory>

#include "backends/cpu/interpreter.h"

namespace gradops::backends::cpu {

// How many kernels of one rule take as long as the plan.
inline int64_t kernels_worth(const PointwisePlan& plan) {
  return plan.program ? plan.program->cost / Program::kCostOfCall + 1 : 1;
}

template <class T> class Worker {
 public:
  // The most elements of a tile.
  static int64_t capacity_for(const PointwisePlan& plan) {
    if (plan.summed_outputs) return kBufferBytes / sizeof(T);
    constexpr int64_t kBuffered = kTileBytes / sizeof(T);
    const int64_t direct = std::max(8 / kernels_worth(plan), int64_t{1}) * 1024;  // for threads to share evenly
    // A kernel takes the rows of one plane: the first two dimensions.
    const int64_t plane = plan.dims > 1 ? plan.sizes[0] * plan.sizes[1] : 0;
    const bool by_rows = plane > kBuffered && takes_rows(plan, plane) && !plan.scatters;
    const auto is_direct = [&](const Input& x) {
      return x.constant || (x.type == native_type(plan) && (x.dense || (by_rows && x.strides[0] <= size_of(x.type))));
    };
    if ((plan.dims > 1 && !by_rows) ||
        std::count(plan.output_types, plan.output_types + plan.output_count, native_type(plan)) < plan.output_count ||
        !std::all_of(plan.inputs, plan.inputs + plan.input_count, is_direct)) {
      return kBuffered;
    }
    if (!by_rows) return direct;
    // Operand::read_rows buffers each row that repeats one number.
    const auto repeats = [](const Input& x) { return !x.constant && x.strides[0] == 0; };
    const bool buffers_rows = std::any_of(plan.inputs, plan.inputs + plan.input_count, repeats);
    return std::min(direct, buffers_rows ? std::min(plane, kBuffered / kRowUnit * plan.sizes[0]) : plane);
  }

  Worker(const PointwisePlan& plan, const Tiling& tiling, const Target& target)
      : plan_(plan),
        target_(target),
        native_(native_type(plan)),
        has_whole_rows_(tiling.last == 1 && tiling.counts[0] == 1),
        memory_(thread_memory()) {
    for (int k = 0; k < plan.input_count; ++k) {
      const Input& input = plan.inputs[k];
      memory_.inputs[k].describe(tiling, input.data, input.type, input.strides, native_);
      if (!input.data) inputs_[k] = {memory_.inputs[k].repeat(pointwise::number_of<T>(input)), false};
    }
    for (int k = 0; k < plan.output_count; ++k) {
      const Type type = plan.output_types[k];
      for (int64_t d = 0, step = size_of(type); d < plan.dims; step *= plan.sizes[d++]) dense_[k][d] = step;
      const int64_t* strides = plan.scatters ? plan.inputs[0].strides : dense_[k];
      memory_.outputs[k].describe(tiling, plan.outputs[k], type, strides, native_);
    }
    if (plan.program) memory_.interpreter.load(plan, target);
  }

  // An output that is to be summed stays in its buffer.
  void run(const Tile& tile) {
    const bool by_rows = has_whole_rows_ && takes_rows(plan_, tile.size);
    row_length_ = 0;
    for (int k = 0; k < plan_.input_count; ++k) {
      Operand<T>& input = memory_.inputs[k];
      if (by_rows && input.has_plain_rows()) {
        inputs_[k] = input.read_rows(tile, target_), row_length_ = tile.length;
      } else if (plan_.inputs[k].data) {
        inputs_[k] = {input.read(tile, target_), !input.is_constant()};
      }
    }
    for (int k = 0; k < plan_.output_count; ++k) {
      outputs_[k] = is_summed(k) ? memory_.outputs[k].buffer() : memory_.outputs[k].destination(tile);
    }
    const int64_t rest = row_length_ ? 0 : tile.size % kGroup;
    if (tile.size > rest) compute(inputs_, outputs_, tile.size - rest);
    if (rest > 0) compute_rest(tile.size - rest, rest);
    for (int k = 0; k < plan_.output_count; ++k) {
      if (!is_summed(k) && outputs_[k] == memory_.outputs[k].buffer()) memory_.outputs[k].write(tile, target_);
    }
  }

  bool is_summed(int output) const { return plan_.summed_outputs >> output & 1; }
  const T* terms(int output) const { return reinterpret_cast<const T*>(outputs_[output]); }

 private:
  // Too large for the stack of every thread that may call.
  struct Memory {
    Operand<T> inputs[Program::kMostInputs], outputs[Program::kMostOutputs];
    Interpreter<T> interpreter;
  };

  static Memory& thread_memory() {
    thread_local const auto memory = std::make_unique_for_overwrite<Memory>();
    return *memory;
  }

  static Type native_type(const PointwisePlan& plan) {
    return plan.precision == kernels::kHalf && !plan.program ? plan.output_types[0] : kTypeOf<T>;
  }

  // Whether the kernel can take so many elements as rows.
  static bool takes_rows(const PointwisePlan& plan, int64_t count) {
    if (plan.program || plan.precision == kernels::kHalf || std::is_integral_v<T>) return false;
    return (plan.sizes[0] % kRowUnit == 0 && count % kGroup == 0) ||
           (plan.sizes[0] > kRowUnit && is_light(plan.kernel));
  }

  void compute(const Source* inputs, char* const* outputs, int64_t count) {
    if (plan_.program) return memory_.interpreter.run(inputs, outputs, count);
    Span span{count, {}, {}, {}, plan_.parameters, native_, row_length_, {}, is_large<T>(plan_)};
    for (int k = 0; k < plan_.input_count; ++k) {
      span.inputs[k] = inputs[k].first, span.advances[k] = inputs[k].advances, span.gaps[k] = inputs[k].gap;
    }
    for (int k = 0; k < plan_.output_count; ++k) span.outputs[k] = outputs[k];
    target_.kernel(plan_.kernel, plan_.precision)(span);
  }

  void compute_rest(int64_t start, int64_t count) {
    kernels::is_half(native_) ? compute_padded<uint16_t>(start, count) : compute_padded<T>(start, count);
  }

  // Padding with a real element keeps the kernel off its slow paths.
  template <class E> void compute_padded(int64_t start, int64_t count) {
    alignas(64) E from[Program::kMostInputs][kGroup], to[Program::kMostOutputs][kGroup];
    Source inputs[Program::kMostInputs];
    char* outputs[Program::kMostOutputs];
    for (int k = 0; k < plan_.input_count; ++k) {
      inputs[k] = inputs_[k];
      if (!inputs[k].advances) continue;
      inputs[k].first = reinterpret_cast<const char*>(from[k]);
      const E* first = reinterpret_cast<const E*>(inputs_[k].first) + start;
      std::fill_n(from[k], kGroup, *first);
      std::memcpy(from[k], first, count * sizeof(E));
    }
    for (int k = 0; k < plan_.output_count; ++k) outputs[k] = reinterpret_cast<char*>(to[k]);
    compute(inputs, outputs, kGroup);
    for (int k = 0; k < plan_.output_count; ++k) std::memcpy(outputs_[k] + start * sizeof(E), to[k], count * sizeof(E));
  }

  const PointwisePlan& plan_;
  const Target& target_;
  const Type native_;
  const bool has_whole_rows_;
  Memory& memory_;
  int64_t dense_[Program::kMostOutputs][pointwise::kMostDims], row_length_;
  Source inputs_[Program::kMostInputs];
  char* outputs_[Program::kMostOutputs];
};

}  // namespace gradops::backends::cpu
