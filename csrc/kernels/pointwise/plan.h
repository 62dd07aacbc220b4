// One elementwise call, reduced to pointers and strides. The ops layer makes it; each back end runs it.
#pragma once

#include <span>
#include <utility>
#include <vector>

#include "kernels/pointwise/program.h"
#include "kernels/types.h"

namespace gradops::kernels::pointwise {

// Every dimension of a plan has two elements or more, so no output that fits in memory has more.
constexpr int kMostDims = 44;
// What a CUDA kernel's arguments hold. A plan with more takes several launches, and cannot have summed outputs.
constexpr int kMostGpuDims = 16;

struct Source {
  const char* data;  // null for a number, which is then in `real` and `integer`
  Type type;
  double real;
  int64_t integer;
};

struct Input : Source {
  bool dense;                  // laid out like the outputs
  bool constant;               // a number, or one element that is broadcast
  int64_t strides[kMostDims];  // in bytes
};

// The outputs are dense, and dimension 0 varies fastest in them.
struct PointwisePlan {
  KernelId kernel;
  const Program* program;  // null, or what runs in place of `kernel`
  Precision precision;
  int64_t count;
  int dims;
  int64_t sizes[kMostDims];
  int input_count, output_count;
  Input inputs[Program::kMostInputs];
  char* outputs[Program::kMostOutputs];
  Type output_types[Program::kMostOutputs];
  bool scatters;  // the one output is not dense after all: it is input 0, overwritten
  // A bit for each output that is summed over some dimensions, and a bit for each of those dimensions. Such
  // an output is dense in the others.
  int summed_outputs;
  uint64_t summed_dims;
  double parameters[rules::kMostParameters];
};

// A source that is a number, in the type that the kernel computes in.
template <class T> GRADOPS_INLINE T number_of(const Source& input) {
  return std::is_integral_v<T> ? static_cast<T>(input.integer) : static_cast<T>(input.real);
}

// A back end's kernels for one rule. Null where the rule has no such kernel.
template <class Kernel> struct RuleKernels {
  Kernel all[kPrecisions * rules::kGradMasks];
  bool is_light;
  Kernel at(Precision precision, int grad_mask) const { return all[precision * rules::kGradMasks + grad_mask]; }
};

template <class Kernel> using FamilyKernels = std::span<const RuleKernels<Kernel>>;

// What a formula computes on.
template <Precision kPrecision>
using NumberFor = std::conditional_t<kPrecision == kHalf, math::HalfNumber,
                                     math::Number<std::conditional_t<kPrecision == kDouble, double, float>>>;

// The kernels of each rule of a family. Maker::make<Rule, kMask, kPrecision>() gives one.
template <class Maker, class Rule, rules::GradMask kMask, Precision kPrecision>
constexpr typename Maker::Kernel kernel_or_null() {
  constexpr bool offered = kPrecision == kInteger ? rules::kHasInteger<Rule> && kMask == rules::kForward
                                                  : kPrecision != kHalf || Rule::info.has_half_kernels;
  if constexpr (offered && rules::kHasKernel<Rule, kMask>) {
    return Maker::template make<Rule, kMask, kPrecision>();
  } else {
    return nullptr;
  }
}

template <class Maker, class Rule, int... kIndex>
constexpr RuleKernels<typename Maker::Kernel> kernels_of_rule(std::integer_sequence<int, kIndex...>, bool is_light) {
  return {{kernel_or_null<Maker, Rule, rules::GradMask{kIndex % rules::kGradMasks},
                          Precision{kIndex / rules::kGradMasks}>()...},
          is_light};
}

template <class Maker, class... Rules>
FamilyKernels<typename Maker::Kernel> kernels_of_family(rules::Family<Rules...>) {
  static constexpr RuleKernels<typename Maker::Kernel> table[] = {kernels_of_rule<Maker, Rules>(
      std::make_integer_sequence<int, kPrecisions * rules::kGradMasks>{}, rules::kIsLight<rules::Family<Rules...>>)...};
  return table;
}

// The table that a KernelId indexes.
template <class Kernel> std::vector<RuleKernels<Kernel>> joined(std::initializer_list<FamilyKernels<Kernel>> families) {
  std::vector<RuleKernels<Kernel>> all;
  for (const FamilyKernels<Kernel> family : families) all.insert(all.end(), family.begin(), family.end());
  return all;
}

}  // namespace gradops::kernels::pointwise
