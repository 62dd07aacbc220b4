#include "ops/pointwise/python.h"

#include "families.h"
#include "ops/pointwise/parameters.h"

namespace gradops::ops::pointwise {
namespace {

std::vector<std::string> names_in(const char* const (&names)[2]) { return {names, std::ranges::find(names, nullptr)}; }

}  // namespace

std::vector<RuleDescription> describe_rules() {
#define GRADOPS_NAME_FAMILY(name) #name,
  constexpr const char* kFamilies[] = {GRADOPS_FOR_EACH_FAMILY(GRADOPS_NAME_FAMILY)};
  std::vector<RuleDescription> all;
  for (const Rule& rule : all_rules()) {
    const rules::Info& info = rule.info;
    RuleDescription& described = all.emplace_back();
    described = {info.name, kFamilies[rule.family], rule.index,    info.operand_count(),
                 {},        info.wide_parameter,    rule.is_light, rule.stands_alone};
    if (info.output_of) described.output_of = info.output_of;
    described.reads.assign(info.reads, info.reads + info.operand_count());
    described.aliases = names_in(info.aliases);
    for (const rules::Parameter& parameter : c10::ArrayRef(info.parameters, info.parameter_count())) {
      described.parameters.emplace_back(value_of_none(parameter), names_in(parameter.choices));
    }
    for (const auto& overloads : rule.ops) {
      for (const RuleOp* op : overloads) {
        if (op) described.ops.emplace_back(op->name, op->overload, op->grad_mask);
      }
    }
  }
  return all;
}

std::optional<std::string> shortcut_of_rule(const std::string& name, double y) {
  const Rule* shortcut = rule_named(name).shortcut_for(y);
  return shortcut ? std::optional<std::string>(shortcut->info.name) : std::nullopt;
}

bool rule_needs_double(const std::string& name, std::vector<double> parameters) {
  parameters.resize(rules::kMostParameters);
  return rule_named(name).needs_double(parameters.data());
}

}  // namespace gradops::ops::pointwise
