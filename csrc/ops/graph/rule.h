// A rule struct of csrc/rules, described to code that is no template.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "kernels/pointwise/program.h"

namespace gradops::ops::graph {

using rules::GradMask;

class Symbol;

constexpr size_t kMostRules = 256;  // that a KernelId can number

constexpr GradMask mask_of(int operand) { return GradMask{1 << operand}; }

struct Rule {
  rules::Info info;
  int number;  // among all_rules()
  const char* family;
  int index;       // in that family
  int grad_masks;  // a bit for each GradMask that has one
  bool has_integer, needs_nonzero_integer_y, is_light, stands_alone, is_only_in_graphs;
  // For each partial, the operands that it reads only to compare them.
  rules::Reads only_compared[rules::kMostOperands];
  // Null if the second derivatives are zero. Takes the operands and the parameters.
  rules::HessianOfThree<Symbol> (*curvature)(const std::vector<Symbol>&);
  // The value of a partial that reads no operand.
  double (*constant_slope)(int operand, const double* parameters);
  const char* (*shortcut)(double y);
  const Rule *output_of, *from_output;  // the rule that info.output_of names, and the one that names this. Or null

  // Whether it has that kernel, or takes its value from `output_of`.
  bool computes(int grad_mask) const { return grad_masks >> grad_mask & 1 || (grad_mask == 0 && output_of); }
  // The unary rule that stands in when the second operand is `y`, or null.
  const Rule* shortcut_for(double y) const;
  kernels::pointwise::KernelId kernel(GradMask mask) const { return {uint8_t(number), uint8_t(mask)}; }
  // Whether float32 cannot hold one of these parameters.
  bool needs_double(const double* parameters) const;
};

const std::vector<Rule>& all_rules();
// Null if there is none.
const Rule* find_rule(std::string_view name);
const Rule& rule_named(std::string_view name);

// What the parameter must be, such as "finite", if it cannot take this value. Otherwise null.
const char* unmet_requirement(const rules::Parameter& parameter, double value);

}  // namespace gradops::ops::graph
