// One elementwise call, reduced to pointers and strides. The ops layer makes it; each back end runs it.
#pragma once

#include <utility>

#include "kernels/types.h"
#include "rules/evaluate.h"

namespace gradops::kernels::pointwise {

// Every dimension of a plan has two elements or more, so no output that fits in memory has more.
constexpr int kMostDims = 44;

struct Input {
  const char* data;  // null for a number, which is then in `real` and `integer`
  Type type;
  double real;
  int64_t integer;
  bool dense;                  // laid out like the outputs
  bool constant;               // a number, or one element that is broadcast
  int64_t strides[kMostDims];  // in bytes
};

// Where a rule's kernels are in a back end's tables.
struct KernelId {
  int family, rule;
  rules::Pass pass;
};

// The outputs are dense, and dimension 0 varies fastest in them.
struct PointwisePlan {
  KernelId kernel;
  int64_t count;
  int dims;
  int64_t sizes[kMostDims];
  int input_count, output_count;
  Input inputs[rules::kMostInputs];
  char* outputs[rules::kMostOutputs];
  Type output_type;
  bool scatters;  // the one output is not dense after all: it is input 0, overwritten
  double parameters[rules::kMostParameters];
};

// An Input that is a number, in the type that the kernel computes in.
template <class T> GRADOPS_INLINE T number_of(const Input& input) {
  return std::is_integral_v<T> ? static_cast<T>(input.integer) : static_cast<T>(input.real);
}

// A back end's kernels for one rule. Null where the rule has no such pass.
template <class Kernel> struct RuleKernels {
  Kernel at[kPrecisions][rules::kPasses];
};

// The kernels of each rule of a family. Maker::make<Rule, kPass, T>() gives the one that computes in T.
template <class Maker, class Rule, rules::Pass kPass, class T> constexpr typename Maker::Kernel kernel_or_null() {
  constexpr bool offered = !std::is_integral_v<T> || (rules::kHasInteger<Rule> && kPass == rules::kForward);
  if constexpr (offered && rules::kHasPass<Rule, kPass>) {
    return Maker::template make<Rule, kPass, T>();
  } else {
    return nullptr;
  }
}

template <class Maker, class Rule, int... kPass>
constexpr RuleKernels<typename Maker::Kernel> kernels_of_rule(std::integer_sequence<int, kPass...>) {
  RuleKernels<typename Maker::Kernel> kernels{};
  ((kernels.at[kSingle][kPass] = kernel_or_null<Maker, Rule, rules::Pass{kPass}, float>(),
    kernels.at[kDouble][kPass] = kernel_or_null<Maker, Rule, rules::Pass{kPass}, double>(),
    kernels.at[kInteger][kPass] = kernel_or_null<Maker, Rule, rules::Pass{kPass}, int64_t>()),
   ...);
  return kernels;
}

template <class Maker, class... Rules>
const RuleKernels<typename Maker::Kernel>* kernels_of_family(rules::Family<Rules...>) {
  static constexpr RuleKernels<typename Maker::Kernel> table[] = {
      kernels_of_rule<Maker, Rules>(std::make_integer_sequence<int, rules::kPasses>{})...};
  return table;
}

}  // namespace gradops::kernels::pointwise
