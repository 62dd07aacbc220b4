// One kernel runs any program. All threads take the same step, so they never diverge on it. A thread keeps its slots in
// shared memory. No other thread reads them, so the steps need no barrier.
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

template <class Rule, class... Rules> constexpr bool is_among(rules::Family<Rules...>) {
  return (std::is_same_v<Rule, Rules> || ...);
}
#define GRADOPS_OR_LIGHT(name) || (rules::kIsLight<rules::name> && is_among<Rule>(rules::name()))
template <class Rule> constexpr bool kIsLightRule = false GRADOPS_FOR_EACH_FAMILY(GRADOPS_OR_LIGHT);

// Its slots are numbered without gaps: the inputs, the outputs and the temporaries that it has.
struct ProgramWork {
  PointwiseWork pointwise;
  int input_count, output_count, slots;
  bool is_packed;  // every operand is a vector of the type that the kernel computes in
  Program program;
};
static_assert(sizeof(ProgramWork) <= 4096, "the limit of a kernel's arguments before CUDA 12.1");

template <Precision kPrecision> struct ProgramThread {
  // With a third block, the rare paths of doubles would spill.
  static constexpr int kMostThreads = 128, kLeastBlocks = kPrecision == kernels::kDouble ? 2 : 0;
  using T = ComputedType<kPrecision>;
  using Slot = Packet<T, kQuad>;

  // Passed by value, and so in registers.
  struct Arguments {
    Quad<T> inputs[rules::kMostInputs];
    double parameters[rules::kMostParameters];
  };

  template <class Rule, int kMaskNumber> GRADOPS_INLINE static Quad<T> apply_kernel(Arguments& arguments) {
    constexpr rules::GradMask kMask{kMaskNumber};
    Quad<T> output = {};
    if constexpr (rules::kHasKernel<Rule, kMask> && !rules::kStandsAlone<Rule>) {
      using Kernel = RuleKernel<Rule, kMask, kPrecision>;
      constexpr bool unrolls = kIsLightRule<Rule>;
      Kernel::template apply<unrolls>(arguments.inputs, Kernel::parameters_from(arguments.parameters), &output);
    }
    return output;
  }

  template <class Rule> GRADOPS_OUTLINE static Quad<T> apply_rule(int grad_mask, Arguments arguments) {
    if (grad_mask == rules::kForward) return apply_kernel<Rule, rules::kForward>(arguments);
    if (grad_mask == rules::kBackwardX) return apply_kernel<Rule, rules::kBackwardX>(arguments);
    return grad_mask == rules::kBackwardY ? apply_kernel<Rule, rules::kBackwardY>(arguments)
                                          : apply_kernel<Rule, rules::kBackwardZ>(arguments);
  }

  // Finds the rule by bisection.
  template <int kBegin, int kEnd> GRADOPS_INLINE static Quad<T> call(pointwise::KernelId id, const Arguments& given) {
    if constexpr (constexpr int middle = (kBegin + kEnd) / 2; middle == kBegin) {
      return apply_rule<compiled::RuleAt<AllRules, kBegin>>(id.grad_mask, given);
    } else {
      return id.rule < middle ? call<kBegin, middle>(id, given) : call<middle, kEnd>(id, given);
    }
  }

  GRADOPS_INLINE static Slot& slot(int number) {
    return shared_memory<Slot>()[number * block_threads() + thread_index()];
  }

  // The block's threads share the constants, which follow their slots.
  GRADOPS_INLINE static Slot& constant(const ProgramWork& work, int k) {
    return shared_memory<Slot>()[work.slots * block_threads() + k];
  }

  GRADOPS_INLINE static Quad<T> value_of(const ProgramWork& work, int number) {
    const Slot* place =
        number < Program::kFirstConstant ? &slot(number) : &constant(work, number - Program::kFirstConstant);
    Quad<T> quad;
    Slot(*place).unpack(quad.at);
    return quad;
  }

  GRADOPS_INLINE static void run_steps(const ProgramWork& work) {
    Quad<T> accumulator = {};
    GRADOPS_NO_UNROLL
    for (int s = 0; s < work.program.step_count; ++s) {
      const Program::Step& step = work.program.steps[s];
      if (step.inputs[0] != Program::kNone) accumulator = value_of(work, step.inputs[0]);
      const Quad<T> second = value_of(work, step.inputs[1]);
      if (step.opcode == Program::kNone) {
        const double* parameters = work.program.constants + step.parameters;
        const Arguments arguments{{accumulator, second, value_of(work, step.inputs[2]), value_of(work, step.inputs[3])},
                                  {parameters[0], parameters[1]}};
        accumulator = call<0, AllRules::size>(step.kernel, arguments);
      } else {
        pointwise::with_opcode(step.opcode, [&](auto opcode) GRADOPS_LAMBDA {
          using V = math::Number<T>;
          const Quad<T> third = value_of(work, step.inputs[2]);
          GRADOPS_UNROLL
          for (int i = 0; i < kQuad; ++i) {
            T* x = accumulator.at + i;
            pointwise::execute<decltype(opcode)::value>(V::load(x), V::load(second.at + i), V::load(third.at + i))
                .store(x);
          }
        });
      }
      if (step.output != Program::kNone) slot(step.output) = Slot::of(accumulator.at);
    }
  }

  // Four at a time, so that their loads overlap.
  template <class Load, class Convert>
  GRADOPS_INLINE static void load_inputs(const ProgramWork& work, Load load, Convert convert) {
    GRADOPS_NO_UNROLL
    for (int first = 0; first < work.input_count; first += 4) {
      decltype(load(0)) loaded[4] = {};
      GRADOPS_UNROLL
      for (int k = 0; k < 4; ++k) {
        if (first + k < work.input_count) loaded[k] = load(first + k);
      }
      GRADOPS_UNROLL
      for (int k = 0; k < 4; ++k) {
        if (first + k < work.input_count) slot(first + k) = convert(first + k, loaded[k]);
      }
    }
  }

  GRADOPS_INLINE static void run(const ProgramWork& work) {
    const Operands& operands = work.pointwise.operands;
    static_assert(Program::kMostConstants <= kWarp);
    if (const int k = thread_index(); k < work.program.constant_count) {
      const T x = static_cast<T>(work.program.constants[k]);
      constant(work, k) = Slot::of(Quad<T>{{x, x, x, x}}.at);
    }
    sync_block();
    const Walk& walk = work.pointwise.walk;
    const uint32_t position = block_index() * block_threads() + thread_index();
    if (position >= walk.count) return;
    const auto packet = [&](int place) { return reinterpret_cast<Slot*>(operands.data[place]) + position; };
    const int count = work.pointwise.count_at(position);
    if (work.is_packed) {
      load_inputs(work, [&](int k) { return read(packet(k)); }, [](int, const Slot& loaded) { return loaded; });
    } else {
      load_inputs(
          work,
          [&](int k) {
            LoadedQuad<T> loaded;
            loaded.load(operands, k, walk.offset_of(position, k), count);
            return loaded;
          },
          [&](int k, const LoadedQuad<T>& loaded) { return Slot::of(loaded.converted(operands, k).at); });
    }
    run_steps(work);
    GRADOPS_NO_UNROLL
    for (int k = 0; k < work.output_count; ++k) {
      const int place = kFirstOutput + k;
      work.is_packed
          ? write(packet(place), slot(work.input_count + k))
          : store_quad(operands, place, walk.offset_of(position, place), count, value_of(work, work.input_count + k));
    }
  }
};

template <class Thread>
void start_program(const PointwisePlan& plan, const PointwiseWork& piece, const Stream& stream) {
  ProgramWork work{piece,
                   plan.input_count,
                   plan.output_count,
                   plan.input_count + plan.output_count,
                   piece.has_only_vectors && piece.walk.inner_dims == 0,
                   *plan.program};
  for (int k = 0; k < kFirstOutput + plan.output_count; ++k) {
    const bool is_vector = piece.operands.access[k] == Access::kVector;
    if (k < plan.input_count || k >= kFirstOutput)
      work.is_packed &= is_vector && piece.operands.types[k] == kTypeOf<typename Thread::T>;
  }
  const auto renumber = [&](uint8_t& slot) {
    if (slot >= Program::kFirstConstant) return;
    if (slot >= Program::kFirstTemporary) slot -= Program::kMostOutputs - plan.output_count;
    if (slot >= Program::kFirstOutput) slot -= Program::kMostInputs - plan.input_count;
    work.slots = std::max(work.slots, slot + 1);
  };
  for (int s = 0; s < work.program.step_count; ++s) {
    std::ranges::for_each(work.program.steps[s].inputs, renumber);
    renumber(work.program.steps[s].output);
  }
  const auto bytes_for = [&](int threads) {
    return static_cast<int>((threads * work.slots + work.program.constant_count) * sizeof(typename Thread::Slot));
  };
  int threads = Thread::kMostThreads;
  while (bytes_for(threads) > kPlainSharedBytes) threads /= 2;
  start<Thread>(work, {divide_up(piece.walk.count, threads), threads, bytes_for(threads)}, stream);
}

void launch_program(const PointwisePlan& plan, const Stream& stream) {
  start_pieces({plan}, stream, nullptr,
               plan.precision == kernels::kDouble ? start_program<ProgramThread<kernels::kDouble>>
                                                  : start_program<ProgramThread<kernels::kSingle>>);
}

}  // namespace gradops::backends::cuda::GRADOPS_PLATFORM
