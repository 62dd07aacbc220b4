// One kernel runs any program. All threads take the same step, so they never branch apart on it, and a thread keeps its
// slots in local memory, which the L1 cache holds.
#include "all_rules.h"
#include "backends/cuda/kernels.h"
#include "backends/cuda/threads.h"

namespace gradops::backends::cuda::GRADOPS_PLATFORM {
namespace {

using pointwise::Program;

template <Precision kPrecision> struct ProgramThread {
  using T = ComputedType<kPrecision>;
  static constexpr int kElements = kPacketBytes / sizeof(T);

  // A thread's elements move as one packet.
  struct alignas(kPacketBytes) Slot {
    T at[kElements];
  };

  // What a step reads. Its result takes the place of the first input.
  struct Arguments {
    Slot inputs[rules::kMostInputs];
    double parameters[rules::kMostParameters];
  };

  template <class Rule, int kPassNumber> GRADOPS_INLINE static void apply_pass(Arguments& arguments) {
    constexpr rules::Pass kPass{kPassNumber};
    if constexpr (rules::kHasPass<Rule, kPass>) {
      GRADOPS_NO_UNROLL
      for (int i = 0; i < kElements; ++i) {
        T inputs[rules::kInputs<Rule, kPass>];
        GRADOPS_UNROLL
        for (int k = 0; k < rules::kInputs<Rule, kPass>; ++k) inputs[k] = arguments.inputs[k].at[i];
        evaluate<Rule, kPass, kPrecision>(inputs, arguments.parameters, &arguments.inputs[0].at[i]);
      }
    }
  }

  template <class Rule> GRADOPS_OUTLINE static void apply_rule(int pass, Arguments& arguments) {
    if (pass == rules::kForward) return apply_pass<Rule, rules::kForward>(arguments);
    if (pass == rules::kBackwardX) return apply_pass<Rule, rules::kBackwardX>(arguments);
    pass == rules::kBackwardY ? apply_pass<Rule, rules::kBackwardY>(arguments)
                              : apply_pass<Rule, rules::kBackwardZ>(arguments);
  }

  template <class... Rules>
  GRADOPS_INLINE static void apply_family(rules::Family<Rules...>, pointwise::KernelId id, Arguments& arguments) {
    int rule = 0;
    (void)((id.rule == rule++ && (apply_rule<Rules>(id.pass, arguments), true)) || ...);
  }

  GRADOPS_INLINE static void apply(pointwise::KernelId id, Arguments& arguments) {
    int family = 0;
#define GRADOPS_APPLY_FAMILY(name) \
  if (id.family == family++) return apply_family(rules::name{}, id, arguments);
    GRADOPS_FOR_EACH_FAMILY(GRADOPS_APPLY_FAMILY)
#undef GRADOPS_APPLY_FAMILY
  }

  GRADOPS_INLINE static void run(const ProgramWork& work, unsigned block, unsigned thread) {
    const auto& tensors = work.tensors;
    const int64_t first = int64_t{block} * kBlockThreads * kElements + thread;
    if (first >= tensors.count) return;
    Slot slots[Program::kFirstConstant];
    GRADOPS_UNROLL
    for (int i = 0; i < kElements; ++i) {
      const int64_t position = first + i * kBlockThreads;
      int64_t offsets[Program::kMostInputs] = {};
      locate<Program::kMostInputs>(tensors, position < tensors.count ? position : first, offsets);
      GRADOPS_UNROLL
      for (int k = 0; k < Program::kMostInputs; ++k) {
        if (k < work.input_count) slots[k].at[i] = load_element<T>(tensors.inputs[k], offsets[k]);
      }
    }
    for (int s = 0; s < work.program.step_count; ++s) {
      const Program::Step& step = work.program.steps[s];
      Arguments arguments;
      GRADOPS_UNROLL
      for (int k = 0; k < rules::kMostInputs; ++k) arguments.inputs[k] = read(work.program, slots, step.inputs[k]);
      for (int k = 0; k < rules::kMostParameters; ++k)
        arguments.parameters[k] = work.program.constants[step.parameters[k]];
      apply(step.kernel, arguments);
      slots[step.output] = arguments.inputs[0];
    }
    for (int k = 0; k < work.output_count; ++k) {
      GRADOPS_UNROLL
      for (int i = 0; i < kElements; ++i) {
        const int64_t position = first + i * kBlockThreads;
        if (position >= tensors.count) break;
        char* to = tensors.outputs[k] + position * size_of(tensors.output_type);
        store_element(slots[Program::kFirstOutput + k].at[i], to, tensors.output_type);
      }
    }
  }

  GRADOPS_INLINE static Slot read(const Program& program, const Slot* slots, int slot) {
    if (slot < Program::kFirstConstant) return slots[slot];
    Slot copies;
    for (T& x : copies.at) x = static_cast<T>(program.constants[slot - Program::kFirstConstant]);
    return copies;
  }
};

template <class Thread> void start_program(const PointwisePlan& plan, void* stream) {
  const ProgramWork work{decltype(ProgramWork::tensors)(plan), plan.input_count, plan.output_count, *plan.program};
  start<Thread>(work, blocks_for(plan.count, Thread::kElements), stream);
}

}  // namespace

void launch_program(const PointwisePlan& plan, void* stream) {
  plan.precision == kernels::kDouble ? start_program<ProgramThread<kernels::kDouble>>(plan, stream)
                                     : start_program<ProgramThread<kernels::kSingle>>(plan, stream);
}

}  // namespace gradops::backends::cuda::GRADOPS_PLATFORM
