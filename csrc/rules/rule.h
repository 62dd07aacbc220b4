// The vocabulary of rules. A rule is a struct with
//   info        its name, arguments and traits;
//   value       the function, in any stable form: nothing differentiates through it;
//   slope       its derivative, or all its Partials, in any stable form;
//   far_slope   the slope as a math::Far, where it may underflow or overflow. It is used only there, and NaN keeps
//               the plain slope. With several operands it takes the number of one as a template argument;
//   curvature   its second derivative, or Hessian, in terms of rules. Absent if that is zero.
// The first three run on a math::Number and become the kernels. `curvature` runs on symbols. It uses only rules, which
// have derivatives themselves, so every higher order follows from it, as a graph that runs in one pass.
#pragma once

#include "../math/far.h"

#define GRADOPS_FORMULA template <class V> GRADOPS_INLINE static
#define GRADOPS_PARTIAL template <int kOperand, class V> GRADOPS_INLINE static
#define GRADOPS_SYMBOLIC template <class E> static

namespace gradops::rules {

using math::Far;

// For a `far_slope` that holds only in some lanes.
template <class V> GRADOPS_INLINE Far<V> only_where(typename V::Mask holds, Far<V> slope) {
  return Far<V>::choose(holds, slope, {math::kNan, 0});
}

// An argument that is not a tensor and has no gradient. Formulas receive it after the operands.
struct Parameter {
  enum Kind {
    kFinite,       // a float
    kPositive,     // a finite float over 0
    kNonNegative,  // a finite float of 0 or more
    kNonZero,      // a finite float other than 0
    kFactor,       // any number, which may be symbolic
    kLowerBound,   // any number, or None for -inf
    kUpperBound,   // any number, or None for inf
    kOrder,        // an int from 0 to kHighestOrder
    kChoice,       // a string among `choices`; formulas get its index
  };
  const char* name = nullptr;
  Kind kind = kFinite;
  const char* default_value = nullptr;  // as a schema spells it
  const char* choices[2] = {};
};

// The time of a polygamma function grows with its order. At this one, float32 holds it only for x from 47 to 113.
constexpr int kHighestOrder = 200;
constexpr int kMostOperands = 3, kMostParameters = 2;

// What autocast does to the operands: the policy of the op's namesake in torch.
enum class Autocast { kNone, kFloat32OnCuda, kFloat32, kLowerPrecision, kWidestOnCuda, kFloat32OnCpu };

// The operands that a partial derivative depends on. Only those are saved for backward.
enum Reads { kNeither = 0, kX = 1, kY = 2, kBoth = 3, kZ = 4, kAll = 7 };

struct Info {
  const char* name = nullptr;  // private if it starts with an underscore
  const char* operands[kMostOperands] = {"x"};
  Parameter parameters[kMostParameters] = {};
  const char* aliases[2] = {};
  Reads reads[kMostOperands] = {kAll, kAll, kAll};
  // Where the slope is 0 the op has dropped its input, and so drops an infinite or NaN gradient too.
  bool selects = false;
  // A rule whose slope at this op's output is this op's slope, so that the output is saved in place of the input.
  const char* slope_from_output = nullptr;
  // Complex operands go to the ATen op of the same name.
  bool complex = false;
  Autocast autocast = Autocast::kNone;
  // This rule's slope is that of the named rule, as a function of its output. As an op it has that rule's value.
  const char* output_of = nullptr;
  // It has the ops behind gradops.inplace too.
  bool in_place = false;
  // A complex operand gives a real result. It then goes to the op of ops/pointwise/complex.cpp instead.
  bool real_result = false;
  // If not, halves pass through the float32 kernels: for a formula that is long, or that needs all of its digits.
  bool has_half_kernels = true;
  // The value or the slope crosses zero by cancellation. Only bfloat16 can then do with the half kernels' polynomials.
  bool cancels = false;
  // The slope needs only the arithmetic of math::Far, and so is its own `far_slope`.
  bool algebraic = false;
  // The formulas get what rounding took from the one parameter as a second.
  bool wide_parameter = false;
  // If not, a slope that is 0 or subnormal is exact, and `far_slope` serves only where it overflows.
  bool slope_underflows = true;
  // The slope is short, but keeps many numbers at once. A CPU then computes fewer elements together.
  bool crowds_registers = false;

  constexpr int operand_count() const { return operands[2] ? 3 : operands[1] ? 2 : 1; }
  constexpr int parameter_count() const { return (parameters[0].name != nullptr) + (parameters[1].name != nullptr); }
  // A bit for each input that a kernel reads. A backward kernel has the gradient first, and then the operands.
  constexpr int inputs_read(int grad_mask) const {
    int read = 0;
    for (int k = 0; k < kMostOperands; ++k) read |= grad_mask >> k & 1 ? reads[k] : 0;
    read = (grad_mask == 0 ? kAll : read) & ((1 << operand_count()) - 1);
    return grad_mask == 0 ? read : read << 1 | 1;
  }
};

// A base for a rule whose partials read their operands only to compare them. As in torch, they give those no gradient.
struct OnlyCompares {
  static constexpr Reads only_compared[] = {kAll, kAll, kAll};
};

// A base for a rule whose slopes are 0 or 1. A graph needs no backward kernel for it, and it gets no ops.
struct OnlyInGraphs {};

template <class V> struct Partials {
  V x, y;
};

template <class E> struct Hessian {
  E xx, xy, yy;
};

// The same for three operands.
template <class V> struct ThreePartials {
  V x, y, z;
};

template <class E> struct HessianOfThree {
  E xx, xy, xz, yy, yz, zz;
};

// Each family's header ends in the list of its rules.
template <class... Rules> struct Family {
  static constexpr int size = sizeof...(Rules);
};
// Whether its rules are a few instructions each, so that their loops are bound by memory.
template <class Family> constexpr bool kIsLight = false;

// For use in `curvature`: another rule's value, or its slope in operand kOperand. Beside these, symbols have
// arithmetic, comparisons, select, and chain(a, b), a product that is 0 wherever a is.
template <class Rule, class E, class... Rest> E value_of(E x, Rest... rest) {
  return E::value(Rule::info.name, {x, E(rest)...});
}

template <class Rule, int kOperand = 0, class E, class... Rest> E slope_of(E x, Rest... rest) {
  return E::slope(Rule::info.name, kOperand, {x, E(rest)...});
}

}  // namespace gradops::rules
