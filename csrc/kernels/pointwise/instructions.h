// The kernels that cost less than a call, and so are built into the interpreters. A run of them keeps its intermediate
// results in registers. The list changes only the speed.
#pragma once

#include <array>
#include <tuple>

#include "kernels/pointwise/program.h"
#include "rules/arithmetic.h"
#include "rules/from_output.h"
#include "rules/logic.h"
#include "rules/piecewise.h"
#include "rules/roots.h"
#include "rules/rounding.h"

namespace gradops::kernels::pointwise {

// A kernel with one output. If its rule has a parameter, the instruction serves where that is 1.
template <class R, rules::GradMask kMask = rules::kForward> struct Inline {
  using Rule = R;
  static constexpr rules::GradMask kGradMask = kMask;
  static constexpr bool kTakesAnyOrder = true;
};

// The accumulator can hold only its first input, as it mostly does. That keeps the interpreters short.
template <class R, rules::GradMask kMask = rules::kForward> struct InOrder : Inline<R, kMask> {
  static constexpr bool kTakesAnyOrder = false;
};

using InlineKernels =
    std::tuple<Inline<rules::Times>, Inline<rules::Times, rules::kBackwardX>, Inline<rules::Mul>, Inline<rules::Add>,
               Inline<rules::Sub>, Inline<rules::Div>, Inline<rules::Neg>, Inline<rules::Abs>, Inline<rules::Select>,
               Inline<rules::Less>, Inline<rules::LessEqual>, Inline<rules::Equal>, Inline<rules::Maximum>,
               Inline<rules::Minimum>, Inline<rules::TanhFromOutput, rules::kBackwardX>,
               Inline<rules::SigmoidFromOutput, rules::kBackwardX>, Inline<rules::Sqrt>, Inline<rules::Round>,
               Inline<rules::Relu>, InOrder<rules::Relu, rules::kBackwardX>, InOrder<rules::AtLeast>,
               InOrder<rules::AtLeast, rules::kBackwardX>, InOrder<rules::AtMost>,
               InOrder<rules::AtMost, rules::kBackwardX>, InOrder<rules::Maximum, rules::kBackwardX>,
               InOrder<rules::Minimum, rules::kBackwardX>>;

// There is one for each input that an inline kernel reads, with that input in the accumulator.
struct Instruction {
  int kernel;  // its place in InlineKernels
  const char* rule;
  int grad_mask, input_count;
  int places[rules::kMostInputs];  // among the kernel's inputs, of those of a step
};

struct InstructionSet {
  Instruction all[48];
  int count;
};

inline constexpr InstructionSet kInstructions = []<class... Kernels>(std::tuple<Kernels...>) {
  InstructionSet set{};
  int kernel = 0;
  const auto add = [&](const char* rule, int grad_mask, int read, bool takes_any_order) {
    for (int first = 0; read >> first && (first == 0 || takes_any_order); ++first) {
      if (!(read >> first & 1)) continue;
      Instruction& instruction = set.all[set.count++] = {kernel, rule, grad_mask, 1, {first}};
      for (int k = 0; read >> k; ++k) {
        if (k != first && read >> k & 1) instruction.places[instruction.input_count++] = k;
      }
    }
    ++kernel;
  };
  (add(Kernels::Rule::info.name, Kernels::kGradMask, Kernels::Rule::info.inputs_read(Kernels::kGradMask),
       Kernels::kTakesAnyOrder),
   ...);
  return set;
}(InlineKernels{});

template <int kOpcode> constexpr int kInputCount = kInstructions.all[kOpcode].input_count;
template <int kOpcode, int k> constexpr int kPlace = kInstructions.all[kOpcode].places[k];
template <int kOpcode> using KernelOf = std::tuple_element_t<kInstructions.all[kOpcode].kernel, InlineKernels>;
constexpr int kOpcodes = kInstructions.count;

// The inputs are in a step's order. Those that the instruction lacks are ignored.
template <int kOpcode, class V> GRADOPS_INLINE V execute(V accumulator, V second, V third) {
  static_assert(kInputCount<kOpcode> <= 3);
  const V parameters[] = {1, 1};
  V inputs[] = {1, 1, 1, 1}, result;
  inputs[kPlace<kOpcode, 0>] = accumulator;
  if constexpr (kInputCount<kOpcode> > 1) inputs[kPlace<kOpcode, 1>] = second;
  if constexpr (kInputCount<kOpcode> > 2) inputs[kPlace<kOpcode, 2>] = third;
  rules::evaluate<typename KernelOf<kOpcode>::Rule, KernelOf<kOpcode>::kGradMask>(inputs, parameters, &result);
  return result;
}

// Calls visit with the opcode as a std::integral_constant, through one jump.
template <class Visit> GRADOPS_INLINE void with_opcode(int opcode, Visit visit) {
#define GRADOPS_CASE(k)                                                    \
  case k:                                                                  \
    if constexpr (k < kOpcodes) visit(std::integral_constant<int, (k)>()); \
    break;
#define GRADOPS_CASES(k) GRADOPS_CASE(k) GRADOPS_CASE(k + 1) GRADOPS_CASE(k + 2) GRADOPS_CASE(k + 3)
#define GRADOPS_MORE_CASES(k) GRADOPS_CASES(k) GRADOPS_CASES(k + 4) GRADOPS_CASES(k + 8) GRADOPS_CASES(k + 12)
  switch (opcode) { GRADOPS_MORE_CASES(0) GRADOPS_MORE_CASES(16) GRADOPS_MORE_CASES(32) }
#undef GRADOPS_MORE_CASES
#undef GRADOPS_CASES
#undef GRADOPS_CASE
}

}  // namespace gradops::kernels::pointwise
