// A rule's parameters: their schema types, their checks, and the doubles that formulas receive.
#pragma once

#include <array>

#include "ops/op.h"

namespace gradops::ops {

std::string parameter_schema(const rules::Parameter& parameter);

// Raises for a bad value. A symbolic one gives NaN: only tracing has those, and it runs no formula.
std::array<double, rules::kMostParameters> read_parameters(const Op& op, Arguments arguments);

IValue box_parameter(const rules::Parameter& parameter, double value);

}  // namespace gradops::ops
