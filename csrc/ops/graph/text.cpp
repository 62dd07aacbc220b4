#include "ops/graph/text.h"

#include <charconv>

namespace gradops::ops::graph {
namespace {

constexpr std::string_view kVersion = "v1", kStopGradient = "detach", kCustom = "custom", kReturn = "return";
// The longest operation has a name and six numbers of 24 letters.
constexpr size_t kMostLetters = 200 * kMostOperations;

constexpr std::pair<std::string_view, c10::ScalarType> kTypes[] = {
    {"float16", c10::kHalf}, {"bfloat16", c10::kBFloat16}, {"float32", c10::kFloat}, {"float64", c10::kDouble},
    {"bool", c10::kBool},    {"uint8", c10::kByte},        {"int8", c10::kChar},     {"int16", c10::kShort},
    {"int32", c10::kInt},    {"int64", c10::kLong}};

// Removes the next field from `text`.
std::string_view next_field(std::string_view& text, char separator) {
  text.remove_prefix(std::min(text.find_first_not_of(' '), text.size()));
  const std::string_view field = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(field.size() + 1, text.size()));
  return field;
}

class Reader {
 public:
  Graph read(std::string_view text) {
    std::string_view words = part_ = next_field(text, ';');
    require(next_field(words, ' ') == kVersion, "this release reads only graphs of the version ", kVersion);
    require(text.size() <= kMostLetters && std::cmp_less_equal(std::ranges::count(text, ';'), kMostOperations),
            "a graph has at most ", kMostOperations, " operations and ", kMostLetters, " letters");
    require(words.size() <= kMostInputs && words.find('t') != words.npos && words.find_first_not_of("tn") == words.npos,
            "expected a t for each tensor and an n for each number: at most ", kMostInputs, ", with a t among them");
    std::vector<bool> is_number;
    for (const char letter : words) nodes_.push_back(is_number.size()), is_number.push_back(letter == 'n');
    Builder builder(std::move(is_number));
    for (;;) {
      ++part_number_, words = part_ = next_field(text, ';');
      const std::string_view name = next_field(words, ' ');
      if (name == kReturn) break;
      nodes_.push_back(builder.add(operation(name, words)));
    }
    std::vector<Output> outputs;
    for (std::string_view word; !(word = next_field(words, ' ')).empty();) {
      require(outputs.size() < kMostOutputs, "a graph has at most ", kMostOutputs, " outputs");
      outputs.push_back(output(word));
    }
    require(!outputs.empty() && text.empty(), "expected the outputs, and nothing after them");
    return builder.finish(std::move(outputs));
  }

 private:
  void require(bool holds, const auto&... reason) const {
    if (holds) return;
    std::string quoted(part_.substr(0, 60));
    std::ranges::replace_if(quoted, [](char letter) { return letter < ' ' || letter > '~'; }, '?');
    TORCH_CHECK_VALUE(false, "gradops.graph: cannot read part ", part_number_, " of the graph, \"", quoted,
                      part_.size() > quoted.size() ? "...\": " : "\": ", reason...);
  }

  template <class Number> Number number(std::string_view word) const {
    Number number{};
    const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), number);
    require(error == std::errc() && end == word.data() + word.size(), "expected a number");
    return number;
  }

  int argument(std::string_view word) const {
    if (!word.starts_with('$')) return Builder::current().constant(number<double>(word));
    const size_t index = number<size_t>(word.substr(1));
    require(index < nodes_.size(), "an argument must be an input or an earlier operation");
    return nodes_[index];
  }

  Node operation(std::string_view name, std::string_view words) const {
    Node node{name == kStopGradient ? Node::kStopGradient : name == kCustom ? Node::kCustom : Node::kRule};
    if (node.kind == Node::kRule) {
      require((node.rule = find_rule(name)), "expected the name of a rule, or \"return\"");
      const unsigned mask = number<unsigned>(next_field(words, ' '));
      require(mask < rules::kGradMasks && std::popcount(mask) <= 1 && node.rule->computes(mask), "no such kernel");
      node.grad_mask = GradMask(mask);
    }
    for (std::string_view word; !(word = next_field(words, ' ')).empty();) {
      require(node.arguments.size() <= 2 * kMostInputs, "too many arguments");
      node.arguments.push_back(argument(word));
    }
    const int count = node.arguments.size(), parameters = node.rule ? node.rule->info.parameter_count() : 0;
    require(node.kind == Node::kCustom ? count % 2 == 1 : count == (node.rule ? node.input_count() : 1) + parameters,
            "a wrong count of arguments");
    for (int k = count - parameters; k < count; ++k)
      require(Builder::current()[node.arguments[k]].kind == Node::kConstant, "a parameter must be a constant");
    return node;
  }

  Output output(std::string_view word) const {
    Output output{argument(next_field(word, ':'))};
    while (!word.empty()) {
      std::string_view value = next_field(word, ':');
      const std::string_view key = next_field(value, '=');
      if (key == "sum" || key == "drop") {
        (key == "sum" ? output.sum.summed : output.sum.dropped) = number<uint64_t>(value);
      } else {
        const auto type = std::ranges::find(kTypes, key, [](const auto& named) { return named.first; });
        require(type != std::end(kTypes) && value.empty(), "expected sum=, drop= or a type");
        output.type = type->second;
      }
    }
    require(!(output.sum.dropped & ~output.sum.summed), "only a summed dimension can be dropped");
    return output;
  }

  std::string_view part_;
  size_t part_number_ = 1;
  std::vector<int> nodes_;  // by their numbers in the text
};

}  // namespace

std::string write(const Graph& graph) {
  std::string text = c10::str(kVersion, " ");
  for (const bool is_number : graph.is_number) text += is_number ? 'n' : 't';
  std::vector<std::string> words;  // of each node, with a space in front
  size_t count = 0;
  for (const Node& node : graph.nodes) {
    char digits[32] = " ";
    words.push_back(node.kind == Node::kConstant
                        ? std::string(digits, std::to_chars(digits + 1, std::end(digits), node.constant).ptr)
                        : " $" + std::to_string(count++));
    if (node.is_leaf()) continue;
    text.append("; ").append(node.rule ? node.rule->info.name : node.kind == Node::kCustom ? kCustom : kStopGradient);
    if (node.rule) text += " " + std::to_string(node.grad_mask);
    for (const int argument : node.arguments) text += words[argument];
  }
  text.append("; ").append(kReturn);
  for (const auto& [node, type, sum] : graph.outputs) {
    text += words[node];
    for (const auto& [name, named] : kTypes) text += type == named ? c10::str(":", name) : "";
    if (sum.summed) text += ":sum=" + std::to_string(sum.summed);
    if (sum.dropped) text += ":drop=" + std::to_string(sum.dropped);
  }
  return text;
}

Graph read(std::string_view text) { return Reader().read(text); }

}  // namespace gradops::ops::graph
