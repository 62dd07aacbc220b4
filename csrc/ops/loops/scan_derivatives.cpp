#include "ops/loops/scan_derivatives.h"

#include "ops/graph/differentiate.h"
#include "ops/pointwise/cache.h"
#include "ops/singular/hazards.h"

namespace gradops::ops::loops {
namespace differentiating {

using graph::Builder, graph::Symbol, graph::Symbols, pointwise::Words;

// The step, with an output for each result of the op, and a derivative that is NaN at a singular point.
//
// A slope that vanishes in a later step must not pass for a mask. So if a state follows a source, each state gets a
// *shadow*: one more state, whose value is 0, and whose derivative passes all that is no mask.
struct LoudStep {
  LoudStep(const ScanOp& op, const BitMask& wanted, bool is_forward = false) {
    const Graph& step = op.step->graph;
    std::vector<bool> is_differentiated;
    for (size_t k = 0; k < step.input_count(); ++k) {
      is_differentiated.push_back(k < op.states ? op.outputs[k].has_gradient() : wanted[k]);
      if (k < op.states && is_differentiated[k]) carried.push_back({int(k), int(k)});
    }
    std::vector<bool> is_number = step.is_number;
    is_number.resize(step.input_count() + carried.size(), true), is_differentiated.resize(is_number.size());
    Builder builder(is_number);
    Symbols inputs;
    for (size_t k = 0; k < step.input_count(); ++k) inputs.push_back(Symbol::of_node(k));
    const Symbols results = outputs_on(step, inputs);

    const auto follows_source = [&](const Carried& x) {
      return !singular::shadow_of(results[x.output], is_differentiated).is_zero();
    };
    std::vector<singular::Shadow> shadows;
    for (size_t k = 0, count = std::ranges::any_of(carried, follows_source) * carried.size(); k < count; ++k)
      shadows.push_back({carried[k].input, Symbol::of_node(step.input_count() + k)});
    std::vector<graph::Output> outputs = step.outputs;
    for (size_t k = 0; k < outputs.size(); ++k) {
      if (op.outputs[k].has_gradient())
        outputs[k].node = singular::loud_where_singular(results[k], is_differentiated, shadows, is_forward).node();
    }
    for (size_t k = 0; k < op.states; ++k) {
      if (op.roles[k] == kKeptState) outputs.push_back({int(k), op.outputs[outputs.size()].type});
    }
    for (const auto& [input, shadow] : shadows) {
      carried.push_back({shadow.node(), int(outputs.size())});
      outputs.push_back(
          {singular::shadow_of(results[input], is_differentiated, shadows, is_forward).node(), at::kFloat});
    }
    graph = builder.finish(std::move(outputs));
  }

  struct Carried {
    int input, output;
  };
  Graph graph;
  std::vector<Carried> carried;  // the states that have derivatives, and then their shadows
};

// A scan for derivatives. Its first operands are the directions, and then come those of the scan that it
// differentiates.
struct DerivedScan {
  size_t weight() const { return op ? op->weight() : sizeof *this; }

  ScanOp::Pointer op;  // null if there is nothing to compute
  struct Source {
    enum Kind { kDirection, kOperand, kStates, kZero } kind;
    int index;
  };
  std::vector<Source> sources;  // of its operands
  std::vector<int> targets;     // what each of its results is the derivative of, or -1
};

// Collects the operands and the results of a DerivedScan.
struct Assembly {
  Symbol add(DerivedScan::Source source, Role role, bool is_number) {
    derived.sources.push_back(source), roles += role, are_numbers.push_back(is_number);
    return Symbol::of_node(roles.size() - 1);
  }
  // A direction that is left out is zero.
  Symbol add_state(const Tensors& directions, size_t index) {
    const bool is_given = index < directions.size() && directions[index].defined();
    return add({is_given ? DerivedScan::Source::kDirection : DerivedScan::Source::kZero, int(index)}, kState,
               !is_given);
  }
  void give(const Symbol& result, at::ScalarType type, bool is_summed, int target) {
    outputs.push_back({result.node(), type, {is_summed, is_summed}}), derived.targets.push_back(target);
  }

  std::shared_ptr<const DerivedScan> finish(const ScanOp& op, bool is_reversed) {
    Graph graph = builder.finish(std::move(outputs));
    graph.is_number = are_numbers;
    if (!graph.outputs.empty())
      derived.op = ScanOp::of(*GraphOp::of(std::move(graph)), roles, op.dims_after_time, is_reversed);
    return std::make_shared<DerivedScan>(std::move(derived));
  }

  Builder builder;
  DerivedScan derived;
  std::string roles;
  std::vector<bool> are_numbers;
  std::vector<graph::Output> outputs;
};

graph::Derived reverse_step(const ScanOp& op, const LoudStep& step, const std::vector<int>& results,
                            const BitMask& mask) {
  std::vector<int> given;
  std::vector<graph::Wanted> wanted;
  for (const auto& [input, output] : step.carried) given.push_back(output), wanted.push_back({input});
  given.insert(given.end(), results.begin(), results.end());
  for (size_t k = op.states; k < mask.end(); ++k) {
    if (mask[k]) wanted.push_back({int(k)});
  }
  return graph::reverse_mode(step.graph, given, wanted, std::nullopt);
}

// `types` has that of each operand's gradient.
std::shared_ptr<const DerivedScan> reverse_scan(const ScanOp& op, const Tensors& grads, const BitMask& wanted,
                                                c10::ArrayRef<at::ScalarType> types, at::ScalarType opmath) {
  using enum DerivedScan::Source::Kind;
  const LoudStep step(op, wanted);
  std::vector<int> results;
  for (size_t k = op.states; k < grads.size(); ++k) {
    if (grads[k].defined()) results.push_back(k);
  }
  const graph::Derived derived = reverse_step(op, step, results, wanted);

  const size_t directions = step.carried.size() + results.size();
  Assembly all{Builder(std::vector<bool>(directions + op.operands.size()))};
  Symbols sources;
  for (const auto& [input, output] : step.carried) sources.push_back(all.add_state(grads, output));
  for (const int k : results)
    sources.push_back(all.add({kDirection, k}, step.graph.outputs[k].sum.summed ? kConstant : kSequence, false));
  for (int k = 0; k < std::ssize(op.operands); ++k) {
    const bool is_read = std::ranges::count(derived.sources, directions + k);
    sources.push_back(std::cmp_greater_equal(k, op.states)
                          ? all.add({kOperand, k}, Role(op.roles[k]), op.operands[k].is_python_number)
                      : is_read ? all.add({kStates, k}, kSequence, false)
                                : all.add({kZero}, kConstant, true));
  }
  sources.resize(directions + step.graph.input_count(), 0);
  Symbols inputs;
  for (const int source : derived.sources) inputs.push_back(sources[source]);
  const Symbols gradients = outputs_on(derived.graph, inputs);

  for (const auto& [input, output] : step.carried) {
    const size_t k = std::ranges::find(derived.inputs, input) - derived.inputs.begin();
    all.give(k < gradients.size() ? gradients[k] : 0, opmath, false, std::cmp_less(input, op.states) ? input : -1);
  }
  for (size_t k = 0; k < gradients.size(); ++k) {
    const size_t input = derived.inputs[k];
    if (input >= op.states && input < op.operands.size())
      all.give(gradients[k], types[input], op.roles[input] == kConstant, input);
  }
  return all.finish(op, !op.is_reversed);
}

std::shared_ptr<const DerivedScan> forward_scan(const ScanOp& op, const Tensors& tangents, const BitMask& wanted) {
  using enum DerivedScan::Source::Kind;
  const LoudStep step(op, wanted, /*is_forward=*/true);
  std::vector<int> given;
  for (const auto& [input, output] : step.carried) given.push_back(input);
  for (size_t k = op.states; k < tangents.size(); ++k) {
    if (tangents[k].defined()) given.push_back(k);
  }
  const graph::Derived derived = graph::forward_mode(step.graph, given, std::nullopt);

  Assembly all{Builder(std::vector<bool>(given.size() + op.operands.size()))};
  Symbols sources, operands;
  for (const auto& [input, output] : step.carried) sources.push_back(all.add_state(tangents, input));
  for (int k = 0; k < std::ssize(op.operands); ++k)
    operands.push_back(all.add({kOperand, k}, std::cmp_less(k, op.states) ? kState : Role(op.roles[k]),
                               op.operands[k].is_python_number));
  for (const int k : c10::ArrayRef(given).slice(sources.size()))
    sources.push_back(all.add({kDirection, k}, Role(op.roles[k]), false));
  sources.insert(sources.end(), operands.begin(), operands.end());
  sources.resize(given.size() + step.graph.input_count(), 0);
  Symbols inputs, of_outputs;
  for (const int source : derived.sources) inputs.push_back(sources[source]);
  const Symbols of_floats = outputs_on(derived.graph, inputs), results = outputs_on(op.step->graph, operands);
  for (auto next = of_floats.begin(); const graph::Output& output : step.graph.outputs)
    of_outputs.push_back(at::isFloatingType(*output.type) ? *next++ : 0);

  const auto give = [&](size_t k) {
    const graph::Output& output = step.graph.outputs[k];
    all.give(of_outputs[k], *output.type, output.sum.summed, k < op.outputs.size() ? k : -1);
  };
  for (const auto& [input, output] : step.carried) give(output);
  for (size_t k = 0; k < op.states; ++k) all.give(results[k], *op.outputs[k].type, false, -1);
  for (size_t k = op.states; k < op.outputs.size(); ++k) {
    if (op.outputs[k].has_gradient()) give(k);
  }
  return all.finish(op, op.is_reversed);
}

ScanOp::Pointer with_roles(const ScanOp& op, std::string roles) {
  return ScanOp::of(*op.step, std::move(roles), op.dims_after_time, op.is_reversed);
}

Tensors run(const DerivedScan& derived, const Tensors& directions, const Context& c, size_t count) {
  const auto& op = static_cast<const ScanOp&>(c.op);
  const auto kept_among = [&](const std::string& roles, const Tensors& results, int state) {
    return results[op.step->outputs.size() + std::count(roles.begin(), roles.begin() + state, kKeptState)];
  };
  std::string roles = op.roles;
  Tensors again, results(count);
  if (!derived.op) return results;
  Stack arguments;
  for (const auto& [kind, index] : derived.sources) {
    using enum DerivedScan::Source::Kind;
    if (kind == kStates && roles[index] != kKeptState)
      again = with_roles(op, roles.replace(0, op.states, op.states, kKeptState))->call(Arguments(c.arguments).vec());
    arguments.push_back(kind == kDirection ? directions[index]
                        : kind == kOperand ? c.arguments[index]
                        : kind == kStates  ? kept_among(roles, again.empty() ? c.outputs : again, index)
                                           : IValue(0.));
  }
  Tensors computed = derived.op->call(std::move(arguments));
  for (size_t k = 0; k < computed.size(); ++k) {
    if (derived.targets[k] >= 0) results[derived.targets[k]] = std::move(computed[k]);
  }
  return results;
}

thread_local pointwise::CacheByWords<DerivedScan> derived_scans;

Words key_of(const ScanOp& op, bool is_reverse, const Tensors& directions, const BitMask& wanted) {
  Words key{op.serial, is_reverse};
  for (const Tensor& x : directions) key.push_back(x.defined());
  for (size_t k = 0; k < op.operands.size(); ++k) key.push_back(wanted[k]);
  return key;
}

Tensors gradients(const Tensors& grads, const Context& c) {
  const auto& op = static_cast<const ScanOp&>(c.op);
  const Call call(op, c.arguments);
  const at::ScalarType opmath = op.step->opmath_type(call);
  const c10::SymDimVector lanes = op.broadcast(call);
  Words key = key_of(op, true, grads, c.wanted);
  // What autograd has yet to sum is rounded only after that.
  c10::SmallVector<at::ScalarType> types(op.operands.size(), opmath);
  for (size_t k = 0; k < types.size(); ++k) {
    if (c.wants(k) && op.roles[k] == kSequence && std::ranges::equal(op.broadcast_shape(k, c.arguments), lanes, equal))
      types[k] = call.operand(k).scalar_type();
    key.push_back(uint64_t(types[k]));
  }
  key.push_back(uint64_t(opmath));
  const auto derived = derived_scans.find(key, [&] { return reverse_scan(op, grads, c.wanted, types, opmath); });
  return run(*derived, grads, c, types.size());
}

Tensors tangents(const Tensors& given, const Context& c) {
  const auto& op = static_cast<const ScanOp&>(c.op);
  const auto derived =
      derived_scans.find(key_of(op, false, given, c.wanted), [&] { return forward_scan(op, given, c.wanted); });
  return run(*derived, given, c, op.outputs.size());
}

}  // namespace differentiating

Derivative derivative_of_scan(const Graph& step, const std::string& roles) {
  const size_t kept = std::ranges::count(roles, kKeptState);
  return {.backward = differentiating::gradients,
          .tangents = differentiating::tangents,
          .outputs = step.outputs.size() + kept,
          .reads_all = step.input_count(),
          .reads_last_outputs = kept};
}

ScanOp::Pointer keeping_states(const ScanOp& op, const BitMask& wanted) {
  using namespace differentiating;
  thread_local pointwise::CacheByWords<ScanOp> known;
  return known.find(key_of(op, true, {}, wanted), [&] {
    const LoudStep step(op, wanted);
    std::vector<int> results;
    for (size_t k = op.states; k < op.outputs.size(); ++k) {
      if (op.outputs[k].has_gradient()) results.push_back(k);
    }
    const std::vector<int> read = reverse_step(op, step, results, wanted).sources;
    std::string roles = op.roles;
    for (size_t k = 0; k < op.states; ++k)
      roles[k] = std::ranges::count(read, step.carried.size() + results.size() + k) ? kKeptState : kState;
    return with_roles(op, std::move(roles));
  });
}

}  // namespace gradops::ops::loops
