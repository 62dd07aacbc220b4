// Runs any program on the CPU, with the kernels of its steps' rules.
#pragma once

#include "backends/cpu/operand.h"

namespace gradops::backends::cpu {

using pointwise::Program;

// It takes the steps one after another on a piece that is so short that the temporaries stay in the L1 cache.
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

  void run(const Source* inputs, char* const* outputs, int64_t count) {
    bool moves[Program::kSlots] = {};
    for (int k = 0; k < plan_->input_count; ++k) moves[k] = inputs[k].advances;
    std::fill(moves + Program::kFirstOutput, moves + Program::kFirstConstant, true);
    const Program& program = *plan_->program;
    // All streams together, against an L2 cache. Within it, fetching ahead only costs time.
    const bool exceeds_cache = plan_->count * sizeof(T) * (plan_->input_count + plan_->output_count) >= 2 << 20;
    const int lines_per_step = (kLines + program.step_count - 1) / program.step_count;
    for (int64_t start = 0; start < count; start += kPiece) {
      for (int k = 0; k < plan_->input_count; ++k) {
        slots_[k] = reinterpret_cast<T*>(const_cast<char*>(inputs[k].first)) + (moves[k] ? start : 0);
      }
      for (int k = 0; k < plan_->output_count; ++k) {
        slots_[Program::kFirstOutput + k] = reinterpret_cast<T*>(outputs[k]) + start;
      }
      Span span{std::min(kPiece, count - start)};
      for (int s = 0; s < program.step_count; ++s) {
        const Program::Step& step = program.steps[s];
        if (exceeds_cache) fetch_next_piece(moves, s * lines_per_step, std::min((s + 1) * lines_per_step, kLines));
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
  static constexpr int kLine = 64 / sizeof(T), kLines = kPiece / kLine;

  // Most steps touch only temporaries, and memory would stand idle. So each asks for some lines of the next piece.
  GRADOPS_INLINE void fetch_next_piece(const bool* moves, int begin, int end) const {
    const auto fetch = [&](const T* piece) GRADOPS_LAMBDA {
      for (int line = begin; line < end; ++line) __builtin_prefetch(piece + kPiece + line * kLine);
    };
    for (int k = 0; k < plan_->input_count; ++k) {
      if (moves[k]) fetch(slots_[k]);
    }
    for (int k = 0; k < plan_->output_count; ++k) fetch(slots_[Program::kFirstOutput + k]);
  }

  const PointwisePlan* plan_;
  T* slots_[Program::kSlots];
  Kernel kernels_[Program::kMostSteps];
  double parameters_[Program::kMostSteps][rules::kMostParameters];
  alignas(64) T constants_[Program::kMostConstants][kGroup];
  alignas(64) T temporaries_[Program::kMostTemporaries][kPiece];
};

}  // namespace gradops::backends::cpu
