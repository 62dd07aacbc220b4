// What Python needs to know of the rules, to put them into compiled loops. This header needs none of torch's.
#pragma once

#include <optional>
#include <string>
#include <tuple>
#include <vector>

namespace gradops::ops::pointwise {

struct RuleDescription {
  std::string name, family;
  int index, operand_count;
  std::optional<std::string> output_of;
  bool has_wide_parameter, is_light, stands_alone;
  std::vector<std::string> aliases;
  // For each parameter: the number that stands for None, and the strings that stand for 0, 1 and so on.
  std::vector<std::tuple<double, std::vector<std::string>>> parameters;
  // For each operand, a bit for each operand that its partial reads.
  std::vector<int> reads;
  // The name, the overload and the pass of each of its ops.
  std::vector<std::tuple<std::string, std::string, int>> ops;
};

std::vector<RuleDescription> describe_rules();
// The unary rule that stands in when the second operand is this number.
std::optional<std::string> shortcut_of_rule(const std::string& name, double y);
bool rule_needs_double(const std::string& name, std::vector<double> parameters);

}  // namespace gradops::ops::pointwise
