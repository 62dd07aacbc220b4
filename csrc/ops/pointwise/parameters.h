// A rule's parameters: their schema types, their checks, and the doubles that formulas receive.
#pragma once

#include <array>

#include "ops/pointwise/rule_op.h"

namespace gradops::ops::pointwise {

std::string parameter_schema(const rules::Info& info);

// Raises for a bad value. A symbolic one gives NaN: only tracing has those, and it runs no formula.
std::array<double, rules::kMostParameters> read_parameters(const RuleOp& op, Arguments arguments);

// Whether read_parameters would not raise.
bool takes_parameters(const RuleOp& op, Arguments arguments);

inline double value_of_none(const rules::Parameter& bound) {
  return bound.kind == rules::Parameter::kLowerBound ? -math::kInfinity : math::kInfinity;
}

IValue box_parameter(const rules::Parameter& parameter, double value);

}  // namespace gradops::ops::pointwise
