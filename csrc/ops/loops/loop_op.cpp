#include "ops/loops/loop_op.h"

#include "ops/graph/schedule.h"
#include "ops/pointwise/lists.h"
#include "ops/singular/node_kinds.h"

namespace gradops::ops::loops {

Compiled::Compiled(const Graph& step, size_t states, bool is_whole) : stages(graph::stage(step, states, is_whole)) {
  programs.next.assign(stages.results.begin(), stages.results.begin() + states);
  programs.value_count = stages.value_count;
  for (const auto& [stage, parts] : {std::pair{&stages.before, &programs.before},
                                     {&stages.within, &programs.within},
                                     {&stages.after, &programs.after}}) {
    if (stage->outputs.empty()) continue;
    std::vector<int> values{-1};  // for those of the launches
    values.insert(values.end(), stage->inputs.begin(), stage->inputs.end());
    values.insert(values.end(), stage->outputs.begin(), stage->outputs.end());
    for (graph::Launch& launch : graph::as_programs(stage->graph)) {
      auto& part = parts->emplace_back(owned.emplace_back(std::move(launch.program)).get());
      for (const graph::Launch::Input& input : launch.inputs) part.inputs.push_back(values[input.value]);
      for (const size_t output : launch.outputs) {
        while (values.size() <= output) values.push_back(programs.value_count++);
        part.outputs.push_back(values[output]);
      }
    }
  }
}

LoopOp::LoopOp(Op op, Derivative derivative, GraphOp::Pointer given, size_t states, Stack constants)
    : KernelOp(std::move(op), std::move(derivative)),
      step(std::move(given)),
      states(states),
      constants(std::move(constants)),
      key(key_of(name.c_str(), this->constants)),
      serial([] {
        static std::atomic<uint64_t> last = 0;
        return ++last;
      }()),
      has_source_(std::ranges::any_of(
          step->graph.nodes, [](const graph::Node& x) { return x.rule && singular::singularity_of(*x.rule); })) {}

std::string LoopOp::key_of(const char* name, Arguments constants) {
  std::string key = name;
  for (const IValue& x : constants)
    (key += '\n') += x.isString() ? x.toStringRef() : std::to_string(x.toScalar().toLong());
  return key;
}

void LoopOp::dispatch(Stack& stack, std::optional<c10::DispatchKeySet> below) const {
  pointwise::dispatch_lists(*this, stack, below, constants);
}

const Compiled& LoopOp::compiled(bool is_whole) const {
  std::call_once(is_compiled_[is_whole], [&] { compiled_[is_whole].emplace(step->graph, states, is_whole); });
  return *compiled_[is_whole];
}

}  // namespace gradops::ops::loops
