// One kernel runs any program. All threads take the same step, so they never branch apart on it. A thread keeps its
// slots in shared memory. No other thread reads them, so the steps need no barrier.
#include <algorithm>

#include "all_rules.h"
#include "backends/cuda/kernels.h"
#include "backends/cuda/pointwise/quads.h"

namespace gradops::backends::cuda::GRADOPS_PLATFORM {

using pointwise::Program;

// Its slots are numbered without gaps: the inputs, the outputs and the temporaries that it has.
struct ProgramWork {
  PointwiseWork pointwise;
  int input_count, output_count, slots;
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

  template <class Rule, int kMaskNumber, bool kIsLight> GRADOPS_INLINE static Quad<T> apply_pass(Arguments& arguments) {
    constexpr rules::GradMask kMask{kMaskNumber};
    Quad<T> output = {};
    if constexpr (rules::kHasKernel<Rule, kMask> && !rules::kStandsAlone<Rule>) {
      using F = RuleKernel<Rule, kMask, kPrecision>;
      F::template apply<kIsLight>(arguments.inputs, F::parameters_from(arguments.parameters), &output);
    }
    return output;
  }

  template <class Rule, bool kIsLight> GRADOPS_OUTLINE static Quad<T> apply_rule(int grad_mask, Arguments arguments) {
    if (grad_mask == rules::kForward) return apply_pass<Rule, rules::kForward, kIsLight>(arguments);
    if (grad_mask == rules::kBackwardX) return apply_pass<Rule, rules::kBackwardX, kIsLight>(arguments);
    return grad_mask == rules::kBackwardY ? apply_pass<Rule, rules::kBackwardY, kIsLight>(arguments)
                                          : apply_pass<Rule, rules::kBackwardZ, kIsLight>(arguments);
  }

  template <class... Rules>
  GRADOPS_INLINE static Quad<T> apply_family(rules::Family<Rules...>, pointwise::KernelId id,
                                             const Arguments& arguments) {
    constexpr bool is_light = rules::kIsLight<rules::Family<Rules...>>;
    Quad<T> output = {};
    int rule = 0;
    (void)((id.rule == rule++ && (output = apply_rule<Rules, is_light>(id.grad_mask, arguments), true)) || ...);
    return output;
  }

  GRADOPS_INLINE static Quad<T> apply(pointwise::KernelId id, const Arguments& arguments) {
    int family = 0;
#define GRADOPS_APPLY_FAMILY(name) \
  if (id.family == family++) return apply_family(rules::name{}, id, arguments);
    GRADOPS_FOR_EACH_FAMILY(GRADOPS_APPLY_FAMILY)
#undef GRADOPS_APPLY_FAMILY
    return {};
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

  GRADOPS_INLINE static void run(const ProgramWork& work) {
    const Operands& operands = work.pointwise.operands;
    static_assert(Program::kMostConstants <= kWarp);
    if (const int k = thread_index(); k < work.program.constant_count) {
      const T x = static_cast<T>(work.program.constants[k]);
      constant(work, k) = Slot::of(Quad<T>{{x, x, x, x}}.at);
    }
    sync_block();
    with_own_quad(work.pointwise, [&](const Offsets& offsets, int count) {
      LoadedQuad<T> loaded[Program::kMostInputs];
      GRADOPS_UNROLL
      for (int k = 0; k < Program::kMostInputs; ++k) {
        if (k < work.input_count) loaded[k].load(operands, k, offsets, count);
      }
      GRADOPS_UNROLL
      for (int k = 0; k < Program::kMostInputs; ++k) {
        if (k < work.input_count) slot(k) = Slot::of(loaded[k].converted(operands, k).at);
      }
      GRADOPS_NO_UNROLL
      for (int s = 0; s < work.program.step_count; ++s) {
        const Program::Step& step = work.program.steps[s];
        Arguments arguments;
        GRADOPS_UNROLL
        for (int k = 0; k < rules::kMostInputs; ++k) arguments.inputs[k] = value_of(work, step.inputs[k]);
        GRADOPS_UNROLL
        for (int k = 0; k < rules::kMostParameters; ++k)
          arguments.parameters[k] = work.program.constants[step.parameters[k]];
        slot(step.output) = Slot::of(apply(step.kernel, arguments).at);
      }
      GRADOPS_UNROLL
      for (int k = 0; k < Program::kMostOutputs; ++k) {
        if (k < work.output_count)
          store_quad(operands, kFirstOutput + k, offsets, count, value_of(work, work.input_count + k));
      }
    });
  }
};

template <class Thread>
void start_program(const PointwisePlan& plan, const PointwiseWork& piece, const Stream& stream) {
  ProgramWork work{piece, plan.input_count, plan.output_count, plan.input_count + plan.output_count, *plan.program};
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
