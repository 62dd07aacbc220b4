// What Python needs to know of the rules and of graphs, to put them into compiled loops. This header needs none of
// torch's.
#pragma once

#include <cstdint>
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
  // The name and the overload of each of its ops.
  std::vector<std::tuple<std::string, std::string>> ops;
};

std::vector<RuleDescription> describe_rules();

// A simplified graph. Its first nodes are its inputs.
struct GraphDescription {
  struct Node {
    std::optional<std::string> rule;
    int grad_mask;
    std::vector<int> arguments;
    std::optional<double> constant;
  };
  struct Output {
    int node;
    std::vector<int> summed, dropped;  // dimensions, counted from the end
    bool is_float;
  };
  std::vector<bool> is_number;
  std::vector<Node> nodes;
  std::vector<Output> outputs;
  bool needs_double;
};

GraphDescription describe_graph(const std::string& text);
// That of the gradients of some inputs. Its inputs are the gradients of some outputs, and then the graph's own.
GraphDescription describe_gradients(const std::string& text, const std::vector<int>& outputs,
                                    const std::vector<int>& inputs);
// Of a call of a rule's op, with an input for each argument. `constants` has the arguments that are known numbers.
GraphDescription describe_call(const std::string& full_name, const std::vector<std::optional<double>>& constants);

}  // namespace gradops::ops::pointwise
