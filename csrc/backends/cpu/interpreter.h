// Runs any program on the CPU.
#pragma once

#include "backends/cpu/operand.h"

namespace gradops::backends::cpu {

using pointwise::Program;

// It takes each call, and each run of instructions, over a piece so short that the temporaries stay in the L1 cache.
template <class T> class Interpreter {
 public:
  void load(const PointwisePlan& plan, const Target& target) {
    load(*plan.program, plan.precision, plan.input_count, plan.output_count, target);
    if (is_large<T>(plan)) share_prefetches([&](int k) { return plan.inputs[k].dense; }, [](int) { return true; });
  }

  void load(const Program& program, kernels::Precision precision, int input_count, int output_count,
            const Target& target) {
    program_ = &program, input_count_ = input_count, output_count_ = output_count, target_ = &target;
    for (int k = 0; k < Program::kMostTemporaries; ++k)
      slots_[Program::kFirstTemporary + k] = {reinterpret_cast<char*>(temporaries_[k]), ~0};
    for (int k = 0; k < program.constant_count; ++k) {
      std::fill_n(constants_[k], kGroup, static_cast<T>(program.constants[k]));
      slots_[Program::kFirstConstant + k] = {reinterpret_cast<char*>(constants_[k]), 0};
    }
    stage_count_ = 0;
    for (const Program::Step& step : std::span(program.steps, program.step_count)) {
      if (step.opcode == Program::kNone) {
        const Kernel kernel = target.kernel(step.kernel, precision);  // not every rule has one for halves
        stages_[stage_count_++] = {&step, &step + 1, kernel ? kernel : target.kernel(step.kernel, kernels::kSingle)};
      } else if (stage_count_ > 0 && !stages_[stage_count_ - 1].kernel) {
        ++stages_[stage_count_ - 1].end;
      } else {
        stages_[stage_count_++] = {&step, &step + 1, nullptr};
      }
    }
  }

  // Each stage prefetches some of the tensors, in proportion to its cost, so that memory is never idle for long.
  void share_prefetches(auto fetches_input, auto fetches_output) {
    size_t count = 0;
    for (int k = 0; k < input_count_; ++k) {
      if (fetches_input(k)) streams_[count++] = k;
    }
    for (int k = 0; k < output_count_; ++k) {
      if (fetches_output(k)) streams_[count++] = Program::kFirstOutput + k;
    }
    std::span<const uint8_t> left(streams_, count);
    int cost_left = program_->cost;
    for (Stage& stage : std::span(stages_, stage_count_)) {
      const int cost = stage.kernel ? Program::kCostOfCall : stage.end - stage.begin;
      stage.fetched = left.first((left.size() * cost + cost_left / 2) / cost_left);
      left = left.subspan(stage.fetched.size()), cost_left -= cost;
    }
  }

  void run(const Source* inputs, char* const* outputs, int64_t count) {
    for (int64_t start = 0; start < count; start += kPiece) {
      point_at(inputs, outputs, start);
      for (const Stage& stage : std::span(stages_, stage_count_)) run(stage, std::min(kPiece, count - start));
    }
  }

  // Takes rows of `width` elements one after another, so that a row may read what the one before has written. It may
  // write up to kGroup elements past each.
  void run_rows(const Source* inputs, char* const* outputs, int64_t width, int64_t rows) {
    const int64_t together = (kPiece - kGroup) / width, whole = (width + kGroup - 1) / kGroup * kGroup;
    for (int64_t first = 0; first < rows; first += together) {
      point_at(inputs, outputs, first * width);
      const int64_t count = std::min(together, rows - first),
                    times = stage_count_ == 1 && !stages_[0].kernel ? count : 1;
      for (int64_t at = 0; at < count * width * kSize; at += times * width * kSize) {
        for (const Stage& stage : std::span(stages_, stage_count_)) {
          stage.kernel ? call(stage, at, whole)
                       : target_->run_instructions({stage.begin, stage.end, slots_, {}, width, times, at}, kSize == 8);
        }
      }
    }
  }
  static constexpr int64_t kSize = sizeof(T), kPiece = 2048 / kSize, kLongestRow = kPiece / 2;

 private:
  struct Stage {
    const Program::Step *begin, *end;
    Kernel kernel;  // null for a run of instructions
    std::span<const uint8_t> fetched;
  };

  void point_at(const Source* inputs, char* const* outputs, int64_t start) {
    for (int k = 0; k < input_count_; ++k) {
      const int64_t mask = inputs[k].advances ? ~0 : 0;
      slots_[k] = {const_cast<char*>(inputs[k].first) + (start * kSize & mask), mask};
    }
    for (int k = 0; k < output_count_; ++k) slots_[Program::kFirstOutput + k] = {outputs[k] + start * kSize, ~0};
  }

  void run(const Stage& stage, int64_t count) {
    if (!stage.kernel)
      return target_->run_instructions({stage.begin, stage.end, slots_, stage.fetched, count}, sizeof(T) == 8);
    if (stage.fetched.empty()) return call(stage, 0, count);
    constexpr int64_t kBurst = kPiece / 2;
    for (int64_t start = 0; start < count; start += kBurst) {
      for (const uint8_t slot : stage.fetched) fetch_ahead<kBurst * sizeof(T)>(slots_[slot].first + start * sizeof(T));
      call(stage, start * sizeof(T), std::min(kBurst, count - start));
    }
  }

  void call(const Stage& stage, int64_t at, int64_t count) {
    const Program::Step& step = *stage.begin;
    Span& span = span_;
    span.count = count, span.outputs[0] = slots_[step.output].first + at;
    span.parameters = program_->constants + step.parameters;
#pragma GCC unroll 4
    for (int k = 0; k < rules::kMostInputs; ++k) {
      const SlotAddress slot = slots_[step.inputs[k]];
      span.inputs[k] = slot.first + (at & slot.mask), span.advances[k] = slot.mask;
    }
    stage.kernel(span);
  }

  const Program* program_;
  int input_count_, output_count_;
  const Target* target_;
  SlotAddress slots_[Program::kSlots];
  Stage stages_[Program::kMostSteps];
  int stage_count_;
  Span span_{.type = kTypeOf<T>};  // kept, since clearing one for each call shows in a profile
  uint8_t streams_[Program::kFirstTemporary];
  alignas(64) T constants_[Program::kMostConstants][kGroup];
  alignas(64) T temporaries_[Program::kMostTemporaries][kPiece];
};

}  // namespace gradops::backends::cpu
