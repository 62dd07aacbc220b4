#include "ops/op.h"

#include <ATen/core/dispatch/Dispatcher.h>

namespace gradops::ops {

const Rule& find_rule(std::string_view name) {
  static const auto by_name = [] {
    std::unordered_map<std::string_view, const Rule*> map;
    for (const Rule& rule : all_rules()) map[rule.info.name] = &rule;
    return map;
  }();
  return *by_name.at(name);
}

const Rule* Rule::shortcut_for(const IValue& y) const {
  const bool known = shortcut && (y.isDouble() || y.isInt());
  const char* name = known ? shortcut(y.toScalar().toDouble()) : nullptr;
  return name ? &find_rule(name) : nullptr;
}

std::string Op::title() const {
  const char* stem = rule.info.name + (rule.info.name[0] == '_');
  return c10::str("gradops.", stem, pass == rules::kForward ? "" : "_backward");
}

std::string node_name(const std::string& title) {
  std::string camel;
  bool starts_word = true;
  for (const char letter : title) {
    if (std::isalnum(letter)) camel += static_cast<char>(starts_word ? std::toupper(letter) : letter);
    starts_word = !std::isalnum(letter);
  }
  return camel + "Backward";
}

Stack Op::call(Stack arguments) const {
  handle->callBoxed(arguments);
  return arguments;
}

Stack Op::call_backward(Pass backward, const Tensor& grad, Arguments operands_and_parameters) const {
  Stack stack;
  stack.reserve(1 + operands_and_parameters.size());
  stack.emplace_back(grad);
  stack.insert(stack.end(), operands_and_parameters.begin(), operands_and_parameters.end());
  return rule.ops[backward][form]->call(std::move(stack));
}

}  // namespace gradops::ops
