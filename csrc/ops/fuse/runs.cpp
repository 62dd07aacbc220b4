#include "ops/fuse/runs.h"

#include <set>

#include "ops/graph/differentiate.h"
#include "ops/singular/hazards.h"
#include "ops/singular/node_kinds.h"

namespace gradops::ops::fuse {
namespace building {

using graph::Symbol, graph::Symbols;

Symbol with_slope(const Symbol& value, const Symbol& x, const Symbol& slope) {
  return Symbol::like({.kind = Node::kCustom}, {value, x, slope});
}

// Gives each node of the tape its symbol. The Builder's inputs are some values, and then all the tape's numbers.
class Translator {
 public:
  Translator(const Tape& tape, const Formulas& formulas, c10::ArrayRef<Run::Input> inputs)
      : tape_(tape), formulas_(formulas), first_number_(inputs.size()) {
    for (size_t k = 0; k < inputs.size(); ++k) symbols_.emplace(tape.values[inputs[k].source].node, Symbol::of_node(k));
  }

  Symbol operator()(int node) {
    if (const auto found = symbols_.find(node); found != symbols_.end()) return found->second;
    const int value = formulas_.value_of(node);
    const Symbol made = value >= 0 && formulas_[value].stable ? (*this)(*formulas_[value].stable) : as_written(node);
    return symbols_.emplace(node, made).first->second;
  }

  Symbol operator()(const Term& term) {
    return stabilize::symbol_of(
        term, [&](const Term& x) { return x->is_held ? std::optional((*this)(Formulas::node_of(x))) : std::nullopt; });
  }

 private:
  Symbol as_written(int node) {
    const Node& own = tape_.nodes[node];
    if (own.kind == Node::kConstant) return own.constant;
    if (own.kind == Node::kInput) return Symbol::of_node(first_number_ - 1 - int(own.constant));
    Symbols x;
    for (const int argument : own.arguments) x.push_back((*this)(argument));
    const Symbol value = Symbol::like(own, x);
    if (!own.rule) return value;

    // A number is no pole, and its reciprocal is computed once.
    if (singular::kind_of(*own.rule) == singular::NodeKind::kQuotient && is_number(tape_.nodes[own.arguments[1]])) {
      const bool is_exact =
          x[1].is_constant() && std::abs(x[1].constant()) == std::ldexp(1., std::ilogb(x[1].constant()));
      return is_exact ? x[0] * (1 / x[1]) : with_slope(value, x[0], 1 / x[1]);
    }
    // Code outside sees the rounded output, and only a slope from that cancels its error.
    const int k = formulas_.value_of(node);
    if (const Value* result = k >= 0 ? &tape_.values[k] : nullptr;
        result && result->is_wanted && c10::elementSize(result->type) == 2 && own.rule->output_of &&
        !singular::singularity_of(*own.rule)) {
      const Symbol rounded = Symbol::value(result->type == at::kHalf ? "_to_float16" : "_to_bfloat16", {value});
      return with_slope(value, x[0], Symbol::times_slope(*own.rule, 0, 1, {rounded}));
    }
    return value;
  }

  const Tape& tape_;
  const Formulas& formulas_;
  const int first_number_;
  std::unordered_map<int, Symbol> symbols_;
};

// The values whose tensors torch's own nodes would hold for these calls. It may miss some.
std::set<int> saved_in_torch(const Tape& tape, c10::ArrayRef<int> members) {
  std::set<int> saved;
  for (const int member : members) {
    const Value& value = tape.values[member];
    const Node& node = tape.nodes[value.node];
    const graph::Rule* rule = node.rule;
    if (!value.requires_grad || !rule || rule->info.selects || rule->output_of || rule->info.slope_from_output)
      continue;
    const auto operand_at = [&](int k) -> const Value::Operand* {
      const auto found =
          std::ranges::find(value.operands, node.arguments[k], [&](auto& x) { return tape.values[x.value].node; });
      return found == value.operands.end() ? nullptr : found;
    };
    for (int k = 0; k < node.input_count(); ++k) {
      for (int read = 0; operand_at(k) && tape.values[operand_at(k)->value].requires_grad && read < node.input_count();
           ++read) {
        if (rule->info.reads[k] >> read & 1 && operand_at(read)) saved.insert(operand_at(read)->value);
      }
    }
  }
  return saved;
}

// Finds what the node must save. Every higher derivative is one of this graph.
void differentiate(const Tape& tape, Run& run) {
  std::vector<int> given;
  std::vector<graph::Wanted> wanted;
  for (size_t k = 0; k < run.results.size(); ++k) {
    if (tape.values[run.results[k]].requires_grad) given.push_back(k);
  }
  for (size_t k = 0; k < run.inputs.size(); ++k) {
    if (run.inputs[k].is_connected) wanted.push_back({int(k)});
  }
  if (given.empty()) return;
  const graph::Derived derived = reverse_mode(run.op->graph, given, wanted, std::nullopt);
  for (const size_t source : derived.sources) {
    if (source >= given.size()) run.inputs[source - given.size()].is_read = true;
  }
}

}  // namespace building

graph::Symbols symbols_of_values(const Tape& tape) {
  const Formulas formulas(tape, /*stabilizes=*/true);
  std::vector<Run::Input> inputs;
  for (const int k : tape.inputs) inputs.push_back({k});
  building::Translator symbol_of(tape, formulas, inputs);
  graph::Symbols symbols;
  for (const Value& value : tape.values) symbols.push_back(symbol_of(value.node));
  return symbols;
}

Run run_of(const Tape& tape, const Formulas& formulas, c10::ArrayRef<int> members, std::vector<int> results,
           std::vector<Run::Input> inputs) {
  using namespace building;
  std::vector<bool> is_number(inputs.size()), is_connected;
  is_number.resize(inputs.size() + tape.numbers.size(), true);
  graph::Builder builder(is_number);
  Translator symbol_of(tape, formulas, inputs);
  std::optional<at::ScalarType> common;  // of the floats among the inputs, or Undefined if they differ
  for (const Run::Input& input : inputs) {
    if (const at::ScalarType type = tape.values[input.source].type; type != at::kBool)
      common = type == common.value_or(type) ? type : at::ScalarType::Undefined;
  }
  for (int k = 0; k < std::ssize(tape.numbers); ++k) inputs.push_back({-1 - k});
  for (const Run::Input& input : inputs) is_connected.push_back(input.is_connected);

  Symbol alarm = 0;
  for (const int member : members) {
    symbol_of(tape.values[member].node);
    if (formulas[member].symptom) alarm = alarm + symbol_of(*formulas[member].symptom);
  }
  const Value& last = tape.values[results.back()];
  std::vector<graph::Output> outputs;
  Symbols differentiated;
  const uint64_t all_dims = (uint64_t{1} << last.rank) - 1;
  graph::Sum sum{all_dims, all_dims};  // of the alarm. A launch can sum in only one way
  for (const int result : results) {
    const Value& value = tape.values[result];
    Symbol own = symbol_of(value.node);
    if (value.requires_grad && value.is_blind) own = singular::loud_where_singular(own, is_connected);
    if (value.requires_grad && !value.is_blind) differentiated.push_back(own);
    if (value.sum.summed) sum = value.sum;
    outputs.push_back({own.node(), value.type == common ? std::nullopt : std::optional(value.type), value.sum});
  }
  alarm = alarm + singular::singular_entries(differentiated, is_connected);

  const auto differentiable = std::ranges::count_if(results, [&](int k) { return tape.values[k].requires_grad; });
  Run run{.results = std::move(results)};
  std::vector<int> sources, of_checked;
  run.op = pointwise::GraphOp::of(builder.finish(outputs, &sources));
  const std::set<int> saved = differentiable == 1 ? saved_in_torch(tape, members) : std::set<int>();
  for (const int source : sources)
    run.inputs.emplace_back(inputs[source]).is_saved_in_torch = saved.contains(inputs[source].source);
  if (!alarm.is_zero()) {
    outputs.push_back({alarm.node(), std::nullopt, sum});
    run.checked = pointwise::GraphOp::of(builder.finish(outputs, &of_checked));
    TORCH_INTERNAL_ASSERT(of_checked == sources);
  }
  differentiate(tape, run);
  return run;
}

}  // namespace gradops::ops::fuse
