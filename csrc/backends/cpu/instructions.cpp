// Runs a program's consecutive instructions. Compiled once for each instruction set.
#include "kernels/pointwise/instructions.h"

#include "backends/cpu/kernels.h"

namespace gradops::backends::cpu::GRADOPS_TARGET {
namespace {

using pointwise::Program;

// Takes kRegisters registers of elements, from the byte `at` on, through the steps.
template <class T, int kRegisters> GRADOPS_INLINE void run_at(const Instructions& run, int64_t at) {
  using V = math::Number<T, 1>;
  V accumulator[kRegisters] = {};
  for (const Program::Step* step = run.begin; step != run.end; ++step) {
    const auto reader = [&](int k) GRADOPS_LAMBDA {
      const SlotAddress slot = run.slots[step->inputs[k]];
      return [first = slot.first + (at & slot.mask), stride = int64_t{sizeof(V)} & slot.mask](int r)
                 GRADOPS_LAMBDA { return V::load(reinterpret_cast<const T*>(first + r * stride)); };
    };
    if (step->inputs[0] != Program::kNone) {
      const auto first = reader(0);
#pragma GCC unroll 16
      for (int r = 0; r < kRegisters; ++r) accumulator[r] = first(r);
    }
    pointwise::with_opcode(step->opcode, [&](auto opcode) GRADOPS_LAMBDA {
      const auto second = reader(1), third = reader(2);  // the compiler drops those that are not read
#pragma GCC unroll 16
      for (int r = 0; r < kRegisters; ++r)
        accumulator[r] = pointwise::execute<opcode.value>(accumulator[r], second(r), third(r));
    });
    if (step->output == Program::kNone) continue;
    T* to = reinterpret_cast<T*>(run.slots[step->output].first + at);
#pragma GCC unroll 16
    for (int r = 0; r < kRegisters; ++r) accumulator[r].store(to + r * V::lanes);
  }
}

template <class T> void run_instructions(const Instructions& shared) {
  constexpr int kBytes = sizeof(math::Number<T, 1>);
  const Instructions run = shared;  // a local copy, which the stores cannot alias
  const int64_t end = run.count * sizeof(T);
  int64_t at = 0;
  // With more registers, decoding the steps costs less. But prefetches in larger bursts would stall.
  if constexpr (kBytes == 64) {
    for (; run.fetched.empty() && at + 16 * kBytes <= end; at += 16 * kBytes) run_at<T, 16>(run, at);
  }
  for (; at + 8 * kBytes <= end; at += 8 * kBytes) {
    for (const uint8_t slot : run.fetched) fetch_ahead<8 * kBytes>(run.slots[slot].first + at);
    run_at<T, 8>(run, at);
  }
  for (; at < end; at += 2 * kBytes) run_at<T, 2>(run, at);
}

}  // namespace

void run_instructions(const Instructions& run, bool is_double) {
  is_double ? run_instructions<double>(run) : run_instructions<float>(run);
}

}  // namespace gradops::backends::cpu::GRADOPS_TARGET
