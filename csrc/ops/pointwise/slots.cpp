#include "ops/pointwise/slots.h"

#include "kernels/pointwise/common_formulas.h"

namespace gradops::ops::pointwise {

std::optional<kernels::pointwise::Program> assign_slots(const Formula& formula) {
  using kernels::pointwise::Program;
  if (formula.inputs.size() > Program::kMostInputs || formula.outputs.size() > Program::kMostOutputs ||
      formula.steps.size() > Program::kMostSteps) {
    return std::nullopt;
  }
  std::map<const Symbol::Node*, int> slot_of, readers_left;
  for (size_t k = 0; k < formula.inputs.size(); ++k) slot_of[formula.inputs[k].node()] = k;
  for (size_t k = 0; k < formula.outputs.size(); ++k) slot_of[formula.outputs[k].node()] = Program::kFirstOutput + k;
  for (const Symbol& step : formula.steps) {
    for (const Symbol& x : step.node()->arguments) ++readers_left[x.node()];
  }

  std::vector<double> constants{0};
  const auto place_of = [&](double number) {
    const auto has_its_bits = [=](double x) { return std::bit_cast<uint64_t>(x) == std::bit_cast<uint64_t>(number); };
    const size_t place = std::ranges::find_if(constants, has_its_bits) - constants.begin();
    if (place == constants.size()) constants.push_back(number);
    return place;
  };
  std::vector<int> free_slots;  // the last to be freed is the likeliest to be in the cache
  for (int slot = Program::kFirstConstant; slot-- > Program::kFirstTemporary;) free_slots.push_back(slot);

  using kernels::pointwise::kCommonFormulas;
  const auto common = std::ranges::find(kCommonFormulas, formula.text.toStringView());
  Program program{.common_formula = common == std::end(kCommonFormulas) ? -1 : int(common - kCommonFormulas)};
  for (const Symbol& symbol : formula.steps) {
    const auto& [input, refusal, rule, grad_mask, arguments] = *symbol.node();
    Program::Step& step = program.steps[program.step_count++];
    step.kernel = rule->kernel(grad_mask);
    const size_t inputs = arguments.size() - rule->info.parameter_count();
    for (size_t k = 0; k < inputs; ++k) {
      const Symbol::Node* node = arguments[k].node();
      step.inputs[k] = node ? slot_of[node] : Program::kFirstConstant + place_of(arguments[k].constant());
      if (node && --readers_left[node] == 0 && slot_of[node] >= Program::kFirstTemporary) {
        free_slots.push_back(slot_of[node]);  // a kernel may overwrite its input
      }
    }
    for (size_t k = inputs; k < arguments.size(); ++k) step.parameters[k - inputs] = place_of(arguments[k].constant());
    if (!slot_of.contains(symbol.node())) {
      if (free_slots.empty()) return std::nullopt;
      slot_of[symbol.node()] = free_slots.back();
      free_slots.pop_back();
    }
    step.output = slot_of[symbol.node()];
  }
  if (constants.size() > Program::kMostConstants) return std::nullopt;
  program.constant_count = std::ranges::copy(constants, program.constants).out - program.constants;
  return program;
}

}  // namespace gradops::ops::pointwise
