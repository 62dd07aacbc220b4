#include "ops/graph/lower.h"

#include <span>

#include "kernels/pointwise/instructions.h"

namespace gradops::ops::graph {
namespace {

using kernels::pointwise::Instruction, kernels::pointwise::kInstructions;

constexpr int kOne = -1;  // stands for the node of that constant, which the graph may lack

// The instruction for a node, if there is one. It has the node `previous` in the accumulator if it can.
const Instruction* instruction_for(const Graph& graph, const Node& node, std::optional<int> previous = {}) {
  if (node.rule->info.parameter_count() > 0 && graph.parameters_of(node)[0] != 1) return nullptr;
  const Instruction* found = nullptr;
  for (const Instruction& x : c10::ArrayRef(kInstructions.all, kInstructions.count)) {
    const bool suits = x.grad_mask == node.grad_mask && std::string_view(x.rule) == node.rule->info.name;
    if (suits && (!found || node.arguments[x.places[0]] == previous)) found = &x;
  }
  return found;
}

// A step whose inputs are still nodes.
struct Operation {
  Node node;
  int result;  // the number of its node, or kOne for a copy
  std::optional<int> output;
  const Instruction* instruction;
  c10::SmallVector<int, 4> inputs;
  bool continues;  // its first input is in the accumulator
};

std::vector<Operation> with_copies(const Graph& graph, c10::ArrayRef<int> nodes, c10::ArrayRef<int> outputs) {
  std::vector<Operation> all;
  for (const int node : nodes) all.push_back({graph.nodes[node], node});
  for (size_t k = 0; k < outputs.size(); ++k) {
    const auto own = std::ranges::find(all, outputs[k], &Operation::result);
    if (own != all.end() && !own->output && (k + 1 < outputs.size() || own + 1 == all.end())) {
      own->output = k;
    } else {
      all.push_back({{Node::kRule, {outputs[k], kOne}, &rule_named("mul")}, kOne, k});
    }
  }
  return all;
}

// The place of these numbers among the constants, next to each other.
uint8_t place_of(c10::ArrayRef<double> numbers, Program& program) {
  double* end = program.constants + program.constant_count;
  const auto bits = [](double x) { return std::bit_cast<uint64_t>(x); };
  double* found = std::ranges::search(std::span(program.constants, end), numbers, {}, bits, bits).data();
  if (found == end) program.constant_count = std::ranges::copy(numbers, end).out - program.constants;
  return found - program.constants;
}

}  // namespace

int cost_of(const Graph& graph, const Node& node) {
  return node.is_leaf() ? 0 : instruction_for(graph, node) ? 1 : Program::kCostOfCall;
}

Program lower(const Graph& graph, c10::ArrayRef<int> inputs, c10::ArrayRef<int> nodes, c10::ArrayRef<int> outputs) {
  std::vector<Operation> all = with_copies(graph, nodes, outputs);
  std::unordered_map<int, int> slot_of, reads_left;  // of each node, from its slot
  std::optional<int> in_accumulator;
  for (Operation& x : all) {
    x.instruction = instruction_for(graph, x.node, in_accumulator);
    for (int k = 0; k < (x.instruction ? x.instruction->input_count : x.node.input_count()); ++k)
      x.inputs.push_back(x.node.arguments[x.instruction ? x.instruction->places[k] : k]);
    x.continues = x.instruction && x.inputs[0] == in_accumulator;
    for (const int input : c10::ArrayRef<int>(x.inputs).slice(x.continues)) ++reads_left[input];
    in_accumulator = x.instruction && x.result != kOne ? std::optional(x.result) : std::nullopt;
  }

  Program program{.constant_count = 1, .constants = {1}};
  slot_of[kOne] = Program::kFirstConstant;
  for (size_t k = 0; k < inputs.size(); ++k) slot_of[inputs[k]] = k;
  std::vector<int> free_slots;  // the last to be freed is the likeliest to be in the cache
  for (int slot = Program::kFirstConstant; slot-- > Program::kFirstTemporary;) free_slots.push_back(slot);
  for (const Operation& x : all) {
    Program::Step& step = program.steps[program.step_count++];
    step = {x.instruction ? uint8_t(x.instruction - kInstructions.all) : Program::kNone,
            x.node.rule->kernel(x.node.grad_mask)};
    std::ranges::fill(step.inputs, slot_of[kOne]);
    for (size_t k = x.continues; k < x.inputs.size(); ++k) {
      const int input = x.inputs[k];
      if (!slot_of.contains(input))
        slot_of[input] = Program::kFirstConstant + place_of(graph.nodes[input].constant, program);
      const int slot = step.inputs[k] = slot_of[input];
      if (--reads_left[input] == 0 && slot >= Program::kFirstTemporary && slot < Program::kFirstConstant)
        free_slots.push_back(slot);  // a step may overwrite its input
    }
    if (x.continues) step.inputs[0] = Program::kNone;
    if (const int count = x.node.rule->info.parameter_count(); count > 0 && !x.instruction)
      step.parameters = place_of(c10::ArrayRef(graph.parameters_of(x.node).data(), count), program);
    step.output = x.output ? Program::kFirstOutput + *x.output : Program::kNone;
    if (!x.output && reads_left[x.result] > 0) {
      TORCH_INTERNAL_ASSERT(!free_slots.empty());
      step.output = free_slots.back(), free_slots.pop_back();
    }
    if (x.result != kOne) slot_of[x.result] = step.output;
    program.cost += x.instruction ? 1 : Program::kCostOfCall;
  }
  return program;
}

}  // namespace gradops::ops::graph
