// One elementwise call, reduced to pointers and strides. The ops layer makes it; each back end runs it.
#pragma once

#include <cstdint>

#include "rules/evaluate.h"

namespace gradops {

enum class Type : uint8_t {
  kBool,
  kUInt8,
  kUInt16,
  kUInt32,
  kUInt64,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64
};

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

// The outputs are dense, and dimension 0 varies fastest in them.
struct Plan {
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

// The type that a kernel computes in.
enum Precision { kSingle, kDouble, kInteger, kPrecisions };

constexpr Precision precision_of(Type output) {
  return output == Type::kFloat64 ? kDouble : output >= Type::kFloat16 ? kSingle : kInteger;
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

template <class Maker, class Rule, class... Ts> constexpr RuleKernels<typename Maker::Kernel> kernels_of_rule() {
  return {{{kernel_or_null<Maker, Rule, rules::kForward, Ts>(), kernel_or_null<Maker, Rule, rules::kBackwardX, Ts>(),
            kernel_or_null<Maker, Rule, rules::kBackwardY, Ts>(),
            kernel_or_null<Maker, Rule, rules::kBackwardXY, Ts>()}...}};
}

template <class Maker, class... Rules>
const RuleKernels<typename Maker::Kernel>* kernels_of_family(rules::Family<Rules...>) {
  static constexpr RuleKernels<typename Maker::Kernel> table[] = {
      kernels_of_rule<Maker, Rules, float, double, int64_t>()...};
  return table;
}

// Where a rule's kernels are in a back end's tables.
struct KernelId {
  int family, rule;
  rules::Pass pass;
};

}  // namespace gradops
