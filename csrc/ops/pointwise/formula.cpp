#include "ops/pointwise/formula.h"

#include <charconv>
#include <set>
#include <sstream>

#include "ops/pointwise/parameters.h"
#include "ops/pointwise/slots.h"

namespace gradops::ops::pointwise {
namespace {

using Node = Symbol::Node;

// Turns symbols into a text, with each distinct step once, and only the inputs that they read.
class FormulaWriter {
 public:
  explicit FormulaWriter(const std::vector<Symbol>& outputs) {
    for (const Symbol& output : outputs) find_inputs(output);
    text_ = std::to_string(inputs_.size()) + ";";
    count_ = inputs_.size();
    std::set<std::string> taken;
    std::string returned = " return";
    for (const Symbol& output : outputs) {
      std::string name = name_of(output);
      if (!output.node()->rule || !taken.insert(name).second) name = add_step(" mul 0" + name + " 1;");  // a copy
      returned += name;
    }
    text_ += returned;
  }

  Formula::Derived result() const { return {Formula::parse(text_), {inputs_.begin(), inputs_.end()}}; }

 private:
  void find_inputs(const Symbol& x) {
    if (!x.node() || !seen_.insert(x.node()).second) return;
    TORCH_CHECK_NOT_IMPLEMENTED(!x.node()->refusal, x.node()->refusal);
    if (x.node()->input >= 0) inputs_.insert(x.node()->input);
    for (const Symbol& argument : x.node()->arguments) find_inputs(argument);
  }

  std::string add_step(const std::string& step) {
    text_ += step;
    return " $" + std::to_string(count_++);
  }

  // With a space in front.
  std::string name_of(const Symbol& x) {
    std::string name;
    const Node* node = x.node();
    if (!node) return append_number(name, x.constant()), name;
    if (!node->rule) return " $" + std::to_string(std::distance(inputs_.begin(), inputs_.find(node->input)));
    if (const auto found = name_of_node_.find(node); found != name_of_node_.end()) return found->second;
    std::string step = c10::str(" ", node->rule->info.name, " ", int{node->grad_mask});
    for (const Symbol& argument : node->arguments) step += name_of(argument);
    std::string& known = name_of_step_[step];
    if (known.empty()) known = add_step(step + ";");
    return name_of_node_[node] = known;
  }

  std::set<const Node*> seen_;
  std::set<size_t> inputs_;
  std::map<const Node*, std::string> name_of_node_;
  std::map<std::string, std::string> name_of_step_;
  std::string text_;
  size_t count_;
};

// A derivative for each node. Zero until it is set.
struct Derivatives {
  Symbol& operator[](const Symbol& x) { return by_node.try_emplace(x.node(), 0).first->second; }
  std::map<const Node*, Symbol> by_node;
};

Symbol direction_symbol(size_t k) { return Symbol({.input = static_cast<int>(k)}); }

std::vector<Symbol> reverse_mode(const Formula& formula, int given, int wanted) {
  Derivatives grads;
  for (size_t k = 0; k < formula.outputs.size(); ++k) {
    if (given >> k & 1) grads[formula.outputs[k]] = direction_symbol(k);
  }
  for (auto step = formula.steps.rbegin(); step != formula.steps.rend(); ++step) {
    const std::vector<Symbol>& arguments = step->node()->arguments;
    for (size_t k = 0; k < arguments.size(); ++k) {
      grads[arguments[k]] = grads[arguments[k]] + step->times_derivative(k, grads[*step]);
    }
  }
  std::vector<Symbol> results;
  for (size_t k = 0; k < formula.inputs.size(); ++k) {
    const Symbol& input = formula.inputs[k];
    if (wanted >> k & 1) results.push_back(grads[input].is_zero() ? Symbol::value("_flat", {input}) : grads[input]);
  }
  return results;
}

std::vector<Symbol> forward_mode(const Formula& formula, int given) {
  Derivatives tangents;
  for (size_t k = 0; k < formula.inputs.size(); ++k) {
    if (given >> k & 1) tangents[formula.inputs[k]] = direction_symbol(k);
  }
  for (const Symbol& step : formula.steps) {
    const std::vector<Symbol>& arguments = step.node()->arguments;
    for (size_t k = 0; k < arguments.size(); ++k) {
      tangents[step] = tangents[step] + step.times_derivative(k, tangents[arguments[k]]);
    }
  }
  const Symbol zero = Symbol::value("_flat", {formula.inputs[std::countr_zero<unsigned>(given)]});
  std::vector<Symbol> results;
  for (const Symbol& output : formula.outputs) results.push_back(tangents[output].is_zero() ? zero : tangents[output]);
  return results;
}

// For each output, a bit for each input that it reads. A backward pass reads only the operands that its partial does.
std::vector<int> inputs_read(const Formula& formula) {
  std::map<const Node*, int> read;
  for (size_t k = 0; k < formula.inputs.size(); ++k) read[formula.inputs[k].node()] = 1 << k;
  for (const Symbol& step : formula.steps) {
    const Node& node = *step.node();
    int of_arguments = ~0;
    if (node.grad_mask != rules::kForward) {
      const int partial = std::countr_zero<unsigned>(node.grad_mask);
      of_arguments = (node.rule->info.reads[partial] & ~node.rule->only_compared[partial]) << 1 | 1;
    }
    for (size_t k = 0; k < node.arguments.size(); ++k)
      read[&node] |= of_arguments >> k & 1 ? read[node.arguments[k].node()] : 0;
  }
  std::vector<int> by_output;
  for (const Symbol& output : formula.outputs) by_output.push_back(read[output.node()]);
  return by_output;
}

template <class Number> std::optional<Number> number_in_word(std::string_view word) {
  Number number;
  const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), number);
  return error == std::errc() && end == word.data() + word.size() ? std::optional(number) : std::nullopt;
}

}  // namespace

void append_number(std::string& text, double number) {
  char digits[32] = " ";
  text.append(digits, std::to_chars(digits + 1, std::end(digits), number).ptr);
}

std::shared_ptr<const Formula> Formula::parse(const std::string& text) {
  constexpr size_t kMostRemembered = 1024;  // a parameter that changes at each step makes ever new ones
  static std::mutex mutex;
  static auto* remembered = new std::unordered_map<std::string, std::shared_ptr<const Formula>>;
  const std::lock_guard lock(mutex);
  if (const auto found = remembered->find(text); found != remembered->end()) return found->second;
  auto formula = std::make_shared<const Formula>(text);
  if (remembered->size() >= kMostRemembered) remembered->clear();
  return (*remembered)[text] = std::move(formula);
}

Formula::Formula(const std::string& given) : text(given) {
  const auto require = [&](bool holds) {
    TORCH_CHECK_VALUE(holds, "gradops.higher_derivative: cannot read the formula \"", given, "\"");
  };
  std::istringstream parts(given);
  std::string part, name, word;
  std::getline(parts, part, ';');
  const auto count = number_in_word<size_t>(part);
  require(count && *count <= kFirstInput);
  for (size_t k = 0; k < *count; ++k) inputs.push_back(Symbol({.input = static_cast<int>(kFirstInput + k)}));
  while (std::getline(parts, part, ';')) {
    std::istringstream words(part);
    int grad_mask = 0;
    require(outputs.empty() && words >> name && (name == "return" || words >> grad_mask));
    std::vector<Symbol> arguments;
    while (words >> word) {
      const size_t index = word[0] == '$' ? number_in_word<size_t>(word.substr(1)).value_or(SIZE_MAX) : SIZE_MAX;
      const auto number = number_in_word<double>(word);
      require(number || index < inputs.size() + steps.size());
      arguments.push_back(number ? *number : index < inputs.size() ? inputs[index] : steps[index - inputs.size()]);
    }
    if (name == "return") {
      std::set<const Node*> distinct;
      for (const Symbol& x : arguments) require(x.node() && x.node()->rule && distinct.insert(x.node()).second);
      outputs = std::move(arguments);
      continue;
    }
    const Rule* rule = find_rule(name);
    require(rule && (grad_mask == 0 ? rule->has_value : grad_mask == 1 || grad_mask == 2 || grad_mask == 4) &&
            rule->ops[grad_mask][kTensors]);
    const RuleOp& op = *rule->ops[grad_mask][kTensors];
    require(arguments.size() == op.declared().size());
    Stack boxed(op.operands.size());
    for (const Symbol& x : c10::ArrayRef(arguments).slice(boxed.size())) {
      require(x.is_constant());
      boxed.push_back(box_parameter(rule->info.parameters[boxed.size() - op.operands.size()], x.constant()));
    }
    needs_double |= rule->needs_double(read_parameters(op, boxed).data());
    steps.push_back(Symbol({.rule = rule, .grad_mask = GradMask{grad_mask}, .arguments = std::move(arguments)}));
  }
  require(!outputs.empty());
  read_by_output_ = inputs_read(*this);
  if (std::ranges::none_of(steps, [](const Symbol& step) { return step.node()->rule->stands_alone; }))
    program = assign_slots(*this);
}

int Formula::read_by(int given) const {
  int read = 0;
  for (size_t k = 0; k < outputs.size(); ++k) read |= given >> k & 1 ? read_by_output_[k] : 0;
  return read;
}

const Formula::Derived& Formula::derived(int given, int wanted) const {
  const std::lock_guard lock(mutex_);
  if (const auto found = derived_.find({given, wanted}); found != derived_.end()) return found->second;
  return derived_[{given, wanted}] =
             FormulaWriter(wanted ? reverse_mode(*this, given, wanted) : forward_mode(*this, given)).result();
}

}  // namespace gradops::ops::pointwise
