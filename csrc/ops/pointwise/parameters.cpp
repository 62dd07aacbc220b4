#include "ops/pointwise/parameters.h"

#include <cmath>

namespace gradops::ops::pointwise {
namespace {

using rules::Parameter;

const char* schema_type(Parameter::Kind kind) {
  switch (kind) {
    case Parameter::kFactor:
      return "Scalar";
    case Parameter::kLowerBound:
    case Parameter::kUpperBound:
      return "Scalar?";
    case Parameter::kOrder:
      return "int";
    case Parameter::kChoice:
      return "str";
    default:
      return "float";
  }
}

GRADOPS_RARE double read_parameter(const Op& op, const Parameter& parameter, const IValue& given) {
  const auto require = [&](bool holds, const auto&... what) {
    TORCH_CHECK_VALUE(holds, op.title, ": ", parameter.name, " must be ", what..., ", but got ", given);
  };
  if (given.isNone()) return value_of_none(parameter);
  if (parameter.kind == Parameter::kChoice) {
    const std::string& choice = given.toStringRef();
    const auto [first, second] = parameter.choices;
    require(choice == first || choice == second, "\"", first, "\" or \"", second, "\"");
    return choice == second;
  }
  const c10::Scalar number = given.toScalar();
  if (number.isSymbolic()) return math::kNan;
  require(!number.isComplex(), "real");
  const double x = number.toDouble();
  const char* unmet = graph::unmet_requirement(parameter, x);
  require(!unmet, unmet);
  return x;
}

}  // namespace

std::string parameter_schema(const rules::Info& info) {
  std::string text;
  for (const Parameter& parameter : c10::ArrayRef(info.parameters, info.parameter_count())) {
    text += c10::str(text.empty() ? "" : ", ", schema_type(parameter.kind), " ", parameter.name);
    if (parameter.default_value) text += c10::str("=", parameter.default_value);
  }
  return text;
}

std::array<double, rules::kMostParameters> read_parameters(const RuleOp& op, Arguments arguments) {
  const Parameter* parameters = op.rule.info.parameters;
  const Arguments given = arguments.slice(op.operands.size());
  TORCH_CHECK_VALUE(given.size() < 2 || !given[0].isNone() || !given[1].isNone(), op.title, ": ", parameters[0].name,
                    " and ", parameters[1].name, " must not both be None");
  std::array<double, rules::kMostParameters> values{};
  for (size_t k = 0; k < given.size(); ++k) values[k] = read_parameter(op, parameters[k], given[k]);
  return values;
}

bool takes_parameters(const RuleOp& op, Arguments arguments) {
  const Arguments given = arguments.slice(op.operands.size());
  for (size_t k = 0; k < given.size(); ++k) {
    const Parameter& parameter = op.rule.info.parameters[k];
    const IValue& x = given[k];
    if (x.isString() && x.toStringRef() != parameter.choices[0] && x.toStringRef() != parameter.choices[1])
      return false;
    if ((x.isDouble() || x.isInt() || x.isBool()) && graph::unmet_requirement(parameter, x.toScalar().toDouble()))
      return false;
  }
  return !std::ranges::all_of(given, &IValue::isNone);
}

IValue box_parameter(const Parameter& parameter, double value) {
  if (parameter.kind == Parameter::kChoice) return parameter.choices[value != 0];
  const bool is_int = parameter.kind == Parameter::kOrder && std::abs(value) < 0x1p31;
  return is_int ? IValue(static_cast<int64_t>(value)) : IValue(value);
}

}  // namespace gradops::ops::pointwise
