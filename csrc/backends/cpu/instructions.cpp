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
  auto fetched = run.fetched.begin();
  for (const Program::Step* step = run.begin; step != run.end; ++step) {
    // One tensor a step, since prefetches in larger bursts stall. The hardware's prefetcher has to serve any others.
    if (fetched != run.fetched.end()) fetch_ahead<kRegisters * sizeof(V)>(run.slots[*fetched++].first + at);
    // With a branch for a number, the loads of any other input have fixed offsets.
    const auto with_input = [&](int k, auto use) GRADOPS_LAMBDA {
      const SlotAddress slot = run.slots[step->inputs[k]];
      if (slot.mask) {
        use([first = reinterpret_cast<const T*>(slot.first + at)](int r)
                GRADOPS_LAMBDA { return V::load(first + r * V::lanes); });
      } else {
        use([number = V::load(reinterpret_cast<const T*>(slot.first))](int) GRADOPS_LAMBDA { return number; });
      }
    };
    if (step->inputs[0] != Program::kNone) {
      with_input(0, [&](auto first) GRADOPS_LAMBDA {
#pragma GCC unroll 16
        for (int r = 0; r < kRegisters; ++r) accumulator[r] = first(r);
      });
    }
    pointwise::with_opcode(step->opcode, [&](auto opcode) GRADOPS_LAMBDA {
      const auto execute = [&](auto second, auto third) GRADOPS_LAMBDA {
#pragma GCC unroll 16
        for (int r = 0; r < kRegisters; ++r)
          accumulator[r] = pointwise::execute<opcode.value>(accumulator[r], second(r), third(r));
      };
      const auto unread = [](int) GRADOPS_LAMBDA { return V(1); };
      if constexpr (pointwise::kInputCount<opcode.value> == 1) {
        execute(unread, unread);
      } else if constexpr (pointwise::kInputCount<opcode.value> == 2) {
        with_input(1, [&](auto second) GRADOPS_LAMBDA { execute(second, unread); });
      } else {
        with_input(1, [&](auto second) GRADOPS_LAMBDA {
          with_input(2, [&](auto third) GRADOPS_LAMBDA { execute(second, third); });
        });
      }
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
  const int64_t row = run.count * sizeof(T);
  if (run.times > 0 && row <= kBytes) {
    for (int64_t t = 0; t < run.times; ++t) run_at<T, 1>(run, run.at + t * row);
    return;
  }
  constexpr int kRegisters = kBytes == 64 ? 16 : 8;  // half of them all: the more, the less the decoding costs
  for (int64_t t = 0; t < std::max<int64_t>(run.times, 1); ++t) {
    int64_t at = run.at + t * row;
    const int64_t end = at + row;
    for (; at + kRegisters * kBytes <= end; at += kRegisters * kBytes) run_at<T, kRegisters>(run, at);
    if constexpr (kRegisters > 8) {
      if (at + 8 * kBytes <= end) run_at<T, 8>(run, at), at += 8 * kBytes;
    }
    for (; at < end; at += 2 * kBytes) run_at<T, 2>(run, at);
  }
}

}  // namespace

void run_instructions(const Instructions& run, bool is_double) {
  is_double ? run_instructions<double>(run) : run_instructions<float>(run);
}

}  // namespace gradops::backends::cpu::GRADOPS_TARGET
