// One thread's work on an elementwise plan. Kernels take contiguous rows of their own type. Anything else passes
// through buffers, so every element meets the same instructions, whatever its position, stride or thread.
#pragma once

#include <cstring>
#include <memory>

#include "backends/cpu/operand.h"

namespace gradops::backends::cpu {

using pointwise::Program;

// Runs a program's steps one after another on a piece that is so short that the temporaries stay in the L1 cache.
template <class T> class Interpreter {
 public:
  void load(const PointwisePlan& plan, const Target& target) {
    plan_ = &plan;
    const Program& program = *plan.program;
    std::fill_n(slots_, Program::kSlots, nullptr);
    for (int k = 0; k < Program::kMostTemporaries; ++k) slots_[Program::kFirstTemporary + k] = temporaries_[k];
    for (int k = 0; k < program.constant_count; ++k) {
      std::fill_n(slots_[Program::kFirstConstant + k] = constants_[k], kGroup, static_cast<T>(program.constants[k]));
    }
    for (int s = 0; s < program.step_count; ++s) {
      const Program::Step& step = program.steps[s];
      kernels_[s] = target.kernel(step.kernel, plan.precision);
      for (int k = 0; k < rules::kMostParameters; ++k) parameters_[s][k] = program.constants[step.parameters[k]];
    }
  }

  void run(const char* const* inputs, const bool* advances, char* const* outputs, int64_t count) {
    bool moves[Program::kSlots] = {};
    std::copy_n(advances, plan_->input_count, moves);
    std::fill(moves + Program::kFirstOutput, moves + Program::kFirstConstant, true);
    const Program& program = *plan_->program;
    for (int64_t start = 0; start < count; start += kPiece) {
      for (int k = 0; k < plan_->input_count; ++k) {
        slots_[k] = reinterpret_cast<T*>(const_cast<char*>(inputs[k])) + (advances[k] ? start : 0);
      }
      for (int k = 0; k < plan_->output_count; ++k) {
        slots_[Program::kFirstOutput + k] = reinterpret_cast<T*>(outputs[k]) + start;
      }
      Span span{std::min(kPiece, count - start)};
      for (int s = 0; s < program.step_count; ++s) {
        const Program::Step& step = program.steps[s];
#pragma GCC unroll 4
        for (int k = 0; k < rules::kMostInputs; ++k) {
          span.inputs[k] = slots_[step.inputs[k]];
          span.advances[k] = moves[step.inputs[k]];
        }
        span.outputs[0] = slots_[step.output];
        span.parameters = parameters_[s];
        kernels_[s](span);
      }
    }
  }

 private:
  static constexpr int64_t kPiece = 2048 / sizeof(T);

  const PointwisePlan* plan_;
  T* slots_[Program::kSlots];
  Kernel kernels_[Program::kMostSteps];
  double parameters_[Program::kMostSteps][rules::kMostParameters];
  alignas(64) T constants_[Program::kMostConstants][kGroup];
  alignas(64) T temporaries_[Program::kMostTemporaries][kPiece];
};

template <class T> class Worker {
 public:
  // The most elements of a tile.
  static int64_t capacity_for(const PointwisePlan& plan) {
    const auto is_direct = [&](const Input& x) { return x.constant || (x.dense && x.type == native_type(plan)); };
    const bool needs_no_buffer = plan.dims == 1 && plan.output_type == native_type(plan) && !plan.summed_outputs &&
                                 std::all_of(plan.inputs, plan.inputs + plan.input_count, is_direct);
    return needs_no_buffer ? 8192 : kBufferBytes / sizeof(T);  // few enough to be shared evenly among threads
  }

  Worker(const PointwisePlan& plan, const Tiling& tiling, const Target& target)
      : plan_(plan), target_(target), native_(native_type(plan)), memory_(thread_memory()) {
    for (int k = 0; k < plan.input_count; ++k) {
      const Input& input = plan.inputs[k];
      memory_.inputs[k].describe(tiling, input.data, input.type, input.strides, native_);
      advances_[k] = !memory_.inputs[k].is_constant();
      if (!input.data) inputs_[k] = memory_.inputs[k].repeat(pointwise::number_of<T>(input));
    }
    for (int64_t d = 0, step = size_of(plan.output_type); d < plan.dims; step *= plan.sizes[d++]) dense_[d] = step;
    const int64_t* strides = plan.scatters ? plan.inputs[0].strides : dense_;
    for (int k = 0; k < plan.output_count; ++k) {
      memory_.outputs[k].describe(tiling, plan.outputs[k], plan.output_type, strides, native_);
    }
    if (plan.program) {
      memory_.interpreter.load(plan, target);
    } else {
      kernel_ = target.kernel(plan.kernel, plan.precision);
      takes_rows_ = plan.precision != kernels::kHalf && !std::is_integral_v<T>;
    }
  }

  // An output that is to be summed stays in its buffer.
  void run(const Tile& tile) {
    row_length_ = 0;
    for (int k = 0; k < plan_.input_count; ++k) {
      Operand<T>& input = memory_.inputs[k];
      gaps_[k] = 0;
      if (!plan_.inputs[k].data) continue;
      if (takes_rows_ && input.has_whole_rows(tile)) {
        inputs_[k] = input.locate(tile), gaps_[k] = input.gap(tile), row_length_ = tile.length;
      } else {
        inputs_[k] = input.read(tile, target_);
      }
    }
    for (int k = 0; k < plan_.output_count; ++k) {
      outputs_[k] = is_summed(k) ? memory_.outputs[k].buffer() : memory_.outputs[k].destination(tile);
    }
    const int64_t rest = tile.size % kGroup;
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
    return plan.precision == kernels::kHalf ? plan.output_type : kTypeOf<T>;
  }

  void compute(const char* const* inputs, char* const* outputs, int64_t count) {
    if (plan_.program) return memory_.interpreter.run(inputs, advances_, outputs, count);
    Span span{count, {}, {}, {}, plan_.parameters, native_ == Type::kBFloat16, row_length_, {}};
    for (int k = 0; k < plan_.input_count; ++k) {
      span.inputs[k] = inputs[k], span.advances[k] = advances_[k], span.gaps[k] = gaps_[k];
    }
    for (int k = 0; k < plan_.output_count; ++k) span.outputs[k] = outputs[k];
    kernel_(span);
  }

  void compute_rest(int64_t start, int64_t count) {
    plan_.precision == kernels::kHalf ? compute_padded<uint16_t>(start, count) : compute_padded<T>(start, count);
  }

  // Padding with a real element keeps the kernel off its slow paths.
  template <class E> void compute_padded(int64_t start, int64_t count) {
    alignas(64) E from[Program::kMostInputs][kGroup], to[Program::kMostOutputs][kGroup];
    const char* inputs[Program::kMostInputs];
    char* outputs[Program::kMostOutputs];
    for (int k = 0; k < plan_.input_count; ++k) {
      inputs[k] = advances_[k] ? reinterpret_cast<const char*>(from[k]) : inputs_[k];
      if (!advances_[k]) continue;
      const E* first = reinterpret_cast<const E*>(inputs_[k]) + start;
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
  Memory& memory_;
  Kernel kernel_ = nullptr;
  bool takes_rows_ = false;
  int64_t dense_[pointwise::kMostDims], row_length_, gaps_[Program::kMostInputs];
  const char* inputs_[Program::kMostInputs];
  bool advances_[Program::kMostInputs];
  char* outputs_[Program::kMostOutputs];
};

}  // namespace gradops::backends::cpu
