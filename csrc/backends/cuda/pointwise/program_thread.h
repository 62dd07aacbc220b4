// One kernel runs any program. All threads take the same step, so they never diverge on it. A thread keeps its slots in
// shared memory. No other thread reads them, so the steps need no barrier.
#pragma once

#include <algorithm>

#include "all_rules.h"
#include "backends/cuda/kernels.h"
#include "backends/cuda/pointwise/quads.h"
#include "compiled/step.h"
#include "kernels/pointwise/instructions.h"

namespace gradops::backends::cuda::GRADOPS_PLATFORM {

using pointwise::Program;

template <class... A, class... B> rules::Family<A..., B...> operator+(rules::Family<A...>, rules::Family<B...>);
#define GRADOPS_ADD_FAMILY(name) +rules::name()
using AllRules = decltype(rules::Family<>() GRADOPS_FOR_EACH_FAMILY(GRADOPS_ADD_FAMILY));

// A thread has two packets in each slot, so that decoding a step is spread over eight floats. A warp's slot is a row of
// its first packets and a row of its second ones. The constants come first, with each in the place of one lane.
constexpr int kRowBytes = kWarp * kPacketBytes, kSlotBytes = 2 * kRowBytes;
static_assert(Program::kMostConstants <= kWarp && (1 + Program::kFirstConstant) * kSlotBytes <= kPlainSharedBytes);

// Numbers the slots without gaps: the inputs, the outputs and the temporaries that the program has. Returns their
// count.
inline int close_gaps(Program& program, int input_count, int output_count) {
  int slots = input_count + output_count;
  const auto renumber = [&](uint8_t& slot) {
    if (slot >= Program::kFirstConstant) return;
    if (slot >= Program::kFirstTemporary) slot -= Program::kMostOutputs - output_count;
    if (slot >= Program::kFirstOutput) slot -= Program::kMostInputs - input_count;
    slots = std::max(slots, slot + 1);
  };
  for (int s = 0; s < program.step_count; ++s) {
    std::ranges::for_each(program.steps[s].inputs, renumber);
    renumber(program.steps[s].output);
  }
  return slots;
}

inline int bytes_for(int slots, int threads) { return (1 + threads / kWarp * slots) * kSlotBytes; }

inline int threads_for(int slots, int most) {
  while (bytes_for(slots, most) > kPlainSharedBytes) most /= 2;
  return most;
}

struct ProgramWork {
  PointwiseWork pointwise;
  int input_count, output_count, slots;
  bool is_packed;  // all operands are dense vectors of one type
  Program program;
};
static_assert(sizeof(ProgramWork) <= 4096, "the limit of a kernel's arguments before CUDA 12.1");

template <Precision kPrecision> struct ProgramThread {
  // With more blocks, the rare paths of doubles would spill.
  static constexpr int kMostThreads = 128, kLeastBlocks = kPrecision == kernels::kDouble ? 2 : 5;
  using T = ComputedType<kPrecision>;
  using Values = Elements<T, 2 * Packet<T>::kElements>;
  static constexpr int kPerPacket = Packet<T>::kElements, kQuads = 2 * kPerPacket / kQuad;

  // Passed by value, and so in registers. A place is a byte of shared memory.
  struct Call {
    uint32_t inputs[rules::kMostInputs], output;
    double parameters[rules::kMostParameters];
  };

  template <class Item> GRADOPS_INLINE static Item& at(uint32_t place) {
    return *reinterpret_cast<Item*>(shared_memory<char>() + place);
  }
  GRADOPS_INLINE static Values values_at(uint32_t place) {
    Values x;
    Packet<T>(at<Packet<T>>(place)).unpack(x.at), Packet<T>(at<Packet<T>>(place + kRowBytes)).unpack(x.at + kPerPacket);
    return x;
  }
  GRADOPS_INLINE static void store(const Values& x, uint32_t place) {
    at<Packet<T>>(place) = Packet<T>::of(x.at), at<Packet<T>>(place + kRowBytes) = Packet<T>::of(x.at + kPerPacket);
  }

  // The formula is compiled once, in a loop. Each quarter of the warp starts at another element, and so in other banks.
  template <class Rule, int kMaskNumber> GRADOPS_INLINE static void apply_kernel(const Call& call) {
    constexpr rules::GradMask kMask{kMaskNumber};
    if constexpr (rules::kHasKernel<Rule, kMask> && !rules::kStandsAlone<Rule>) {
      constexpr bool is_missing = kPrecision == kernels::kHalf && !Rule::info.has_half_kernels;
      using Kernel = RuleKernel<Rule, kMask, is_missing ? kernels::kSingle : kPrecision>;
      const auto parameters = Kernel::parameters_from(call.parameters);
      constexpr uint32_t kOffsetBits = kRowBytes | (kPacketBytes - sizeof(T));
      const uint32_t first = thread_index() / 8 % kPerPacket * sizeof(T);
      uint32_t offset = first;
      GRADOPS_NO_UNROLL
      do {
        Elements<T, 1> inputs[Kernel::kInputs], output;
        GRADOPS_UNROLL
        for (int k = 0; k < Kernel::kInputs; ++k)
          Packet<T, 1>(at<Packet<T, 1>>(call.inputs[k] + offset)).unpack(inputs[k].at);
        Kernel::apply_at(0, inputs, parameters, &output);
        at<Packet<T, 1>>(call.output + offset) = Packet<T, 1>::of(output.at);
      } while ((offset = (offset - kOffsetBits) & kOffsetBits) != first);  // counts through those bits, in a cycle
    }
  }

  template <class Rule> GRADOPS_OUTLINE static void apply_rule(int grad_mask, Call call) {
    if (grad_mask == rules::kForward) return apply_kernel<Rule, rules::kForward>(call);
    if (grad_mask == rules::kBackwardX) return apply_kernel<Rule, rules::kBackwardX>(call);
    grad_mask == rules::kBackwardY ? apply_kernel<Rule, rules::kBackwardY>(call)
                                   : apply_kernel<Rule, rules::kBackwardZ>(call);
  }

  // Finds the rule by bisection.
  template <int kBegin, int kEnd> GRADOPS_INLINE static void apply(pointwise::KernelId id, const Call& call) {
    if constexpr (constexpr int middle = (kBegin + kEnd) / 2; middle == kBegin) {
      apply_rule<compiled::RuleAt<AllRules, kBegin>>(id.grad_mask, call);
    } else {
      id.rule < middle ? apply<kBegin, middle>(id, call) : apply<middle, kEnd>(id, call);
    }
  }

  // `own` is the place of this thread's first slot.
  GRADOPS_INLINE static void run_steps(const Program& program, uint32_t own) {
    const auto place_of = [own](uint32_t slot) {
      return slot < Program::kFirstConstant ? own + slot * kSlotBytes : (slot - Program::kFirstConstant) * kPacketBytes;
    };
    GRADOPS_NO_UNROLL
    for (int s = 0; s < program.step_count; ++s) {
      Values accumulator = {};
      GRADOPS_NO_UNROLL
      for (; s < program.step_count && program.steps[s].opcode != Program::kNone; ++s) {
        const Program::Step& step = program.steps[s];
        if (step.inputs[0] != Program::kNone) accumulator = values_at(place_of(step.inputs[0]));
        const Values second = values_at(place_of(step.inputs[1]));
        pointwise::with_opcode(step.opcode, [&](auto opcode) GRADOPS_LAMBDA {
          using V = math::Number<T>;
          const Values third = values_at(place_of(step.inputs[2]));  // the compiler drops it where it is not read
          GRADOPS_UNROLL
          for (int i = 0; i < 2 * kPerPacket; ++i) {
            T* x = accumulator.at + i;
            pointwise::execute<decltype(opcode)::value>(V::load(x), V::load(second.at + i), V::load(third.at + i))
                .store(x);
          }
        });
        if (step.output != Program::kNone) store(accumulator, own + step.output * kSlotBytes);
      }
      if (s == program.step_count) return;
      const auto& [opcode, kernel, inputs, output, parameters] = program.steps[s];
      apply<0, AllRules::size>(kernel,
                               {{place_of(inputs[0]), place_of(inputs[1]), place_of(inputs[2]), place_of(inputs[3])},
                                own + output * kSlotBytes,
                                {program.constants[parameters], program.constants[parameters + 1]}});
    }
  }

  // Calls visit(load, convert, store) with the three functions that move a quad of an operand at a position.
  template <class Visit> GRADOPS_INLINE static void with_mover(const ProgramWork& work, Visit visit) {
    const Operands& operands = work.pointwise.operands;
    const auto as_packets = [&]<class Element>(Element*) {
      using Raw = Packet<Element, kQuad>;
      visit([&](int k, uint32_t position) { return read(reinterpret_cast<const Raw*>(operands.data[k]) + position); },
            [](int, const Raw& loaded, T* to) { loaded.unpack(to); },
            [&](int k, uint32_t position, const T* from) {
              write(reinterpret_cast<Raw*>(operands.data[k]) + position, Raw::of(from));
            });
    };
    const Type type = operands.types[kFirstOutput];
    if (work.is_packed && type == kTypeOf<T>) return as_packets(static_cast<T*>(nullptr));
    if constexpr (sizeof(T) == 4) {
      if (work.is_packed && type == Type::kBFloat16) return as_packets(static_cast<BFloat16*>(nullptr));
      if (work.is_packed && type == Type::kFloat16) return as_packets(static_cast<Float16*>(nullptr));
    }
    const PointwiseWork& piece = work.pointwise;
    visit(
        [&](int k, uint32_t position) {
          LoadedQuad<T> loaded;
          loaded.load(operands, k, piece.walk.offset_of(position, k), piece.count_at(position));
          return loaded;
        },
        [&](int k, const LoadedQuad<T>& loaded, T* to) {
          memcpy(to, loaded.converted(operands, k).at, sizeof(Quad<T>));
        },
        [&](int k, uint32_t position, const T* from) {
          store_quad<T>(operands, k, piece.walk.offset_of(position, k), piece.count_at(position),
                        {{from[0], from[1], from[2], from[3]}});
        });
  }

  GRADOPS_INLINE static void share_constants(const Program& program) {
    if (const int k = thread_index(); k < program.constant_count) {
      Values copies;
      for (T& x : copies.at) x = static_cast<T>(program.constants[k]);
      store(copies, k * kPacketBytes);
    }
    sync_block();
  }

  GRADOPS_INLINE static uint32_t first_slot(int slots) {
    return (1 + thread_index() / kWarp * slots) * kSlotBytes + thread_index() % kWarp * kPacketBytes;
  }

  GRADOPS_INLINE static void run(const ProgramWork& work) {
    share_constants(work.program);
    const uint32_t first = block_index() * block_threads() * kQuads + thread_index(), end = work.pointwise.walk.count;
    if (first >= end) return;
    // A thread that has no second quad computes its first one twice.
    const uint32_t positions[] = {first, first + block_threads() < end ? first + block_threads() : first};
    const uint32_t own = first_slot(work.slots);
    with_mover(work, [&](auto load, auto convert, auto) {
      constexpr int kTogether = 3;  // inputs whose loads overlap
      GRADOPS_NO_UNROLL
      for (int begin = 0; begin < work.input_count; begin += kTogether) {
        decltype(load(0, 0)) loaded[kTogether][kQuads] = {};
        GRADOPS_UNROLL
        for (int n = 0; n < kTogether * kQuads; ++n) {
          if (const int k = begin + n / kQuads; k < work.input_count)
            loaded[n / kQuads][n % kQuads] = load(k, positions[n % kQuads]);
        }
        GRADOPS_UNROLL
        for (int k = 0; k < kTogether; ++k) {
          if (begin + k >= work.input_count) break;
          Values x;
          GRADOPS_UNROLL
          for (int q = 0; q < kQuads; ++q) convert(begin + k, loaded[k][q], x.at + q * kQuad);
          store(x, own + (begin + k) * kSlotBytes);
        }
      }
    });
    run_steps(work.program, own);
    with_mover(work, [&](auto, auto, auto store_quad) {
      GRADOPS_NO_UNROLL
      for (int k = 0; k < work.output_count; ++k) {
        const Values x = values_at(own + (work.input_count + k) * kSlotBytes);
        GRADOPS_UNROLL
        for (int q = 0; q < kQuads; ++q) {
          if (q == 0 || positions[q] != first) store_quad(kFirstOutput + k, positions[q], x.at + q * kQuad);
        }
      }
    });
  }
};

}  // namespace gradops::backends::cuda::GRADOPS_PLATFORM
