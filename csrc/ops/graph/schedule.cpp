#include "ops/graph/schedule.h"

#include <map>
#include <numeric>
#include <set>

#include "ops/graph/simplify.h"

namespace gradops::ops::graph {
namespace {

// A node, and the value that it is to be written to. With none, the node is only to be computed.
struct Task {
  int node, value = -1;
};

// The rule's own kernel, if the nodes are its outputs and all that it reads is at hand. `values` has each node's, or
// -1.
std::optional<Launch> as_one_kernel(const Graph& graph, std::vector<Task> tasks, const std::vector<int>& values) {
  std::ranges::sort(tasks, {}, [&](const Task& task) { return graph.nodes[task.node].grad_mask; });
  const Node& first = graph.nodes[tasks[0].node];
  if (!first.rule || !(first.rule->grad_masks >> first.grad_mask & 1)) return std::nullopt;
  Launch launch{.rule = first.rule, .parameters = graph.parameters_of(first)};
  std::vector<int> arguments(first.arguments.size(), -1);
  for (const Task& task : tasks) {
    const Node& node = graph.nodes[task.node];
    if (node.rule != first.rule || (tasks.size() > 1 && node.grad_mask <= launch.grad_mask)) return std::nullopt;
    for (int k = 0; std::cmp_less(k, arguments.size()); ++k) {
      if (k < node.input_count() && !(node.rule->info.inputs_read(node.grad_mask) >> k & 1)) continue;
      const int x = node.arguments[k], before = std::exchange(arguments[k], x);
      if ((before >= 0 && before != x) || (values[x] < 0 && !graph.nodes[x].is_leaf())) return std::nullopt;
    }
    launch.grad_mask = GradMask(launch.grad_mask | node.grad_mask);
    launch.outputs.push_back(task.value);
  }
  for (const int x : c10::ArrayRef(arguments).slice(0, first.input_count()))
    launch.inputs.push_back(x < 0 ? Launch::Input{-1, 1} : Launch::Input{values[x], graph.nodes[x].constant});
  return launch;
}

std::vector<int> values_of_inputs(const Graph& graph) {
  std::vector<int> values(graph.nodes.size(), -1);
  std::iota(values.begin(), values.begin() + graph.input_count(), 0);
  return values;
}

// Cuts the work on a simplified graph into programs, each as long as the limits allow.
class Splitter {
 public:
  Splitter(Graph graph, std::vector<Launch>& launches, bool only_programs = false)
      : graph_(std::move(graph)),
        launches_(launches),
        only_programs_(only_programs),
        values_(values_of_inputs(graph_)) {}

  const Graph& graph() const { return graph_; }
  int value_count() const { return graph_.input_count() + graph_.outputs.size() + intermediates_; }

  void hoist(const Invariants& invariants) {
    std::vector<Task> targets;
    for (const int node : invariants.nodes) targets.push_back({node, new_value()});
    add(targets, invariants.dims);
    for (const auto& [node, value] : targets) values_[node] = value;
  }

  void add(const std::vector<Task>& targets, uint64_t dims = kAllDims) {
    order(targets);
    for (size_t begin = 0, end; begin < tasks_.size(); begin = end) {
      end = stands_alone(tasks_[begin]) ? begin + 1 : end_of_program(begin);
      launches_.push_back(launch(begin, end));
      launches_.back().dims = dims;
    }
  }

 private:
  int new_value() { return ++intermediates_, value_count() - 1; }
  bool stands_alone(const Task& task) const {
    return !only_programs_ && task.value < 0 && graph_.nodes[task.node].rule->stands_alone;
  }
  c10::ArrayRef<int> reads(const Task& task) const {
    return task.value < 0 ? c10::ArrayRef<int>(graph_.nodes[task.node].arguments) : c10::ArrayRef<int>(task.node);
  }

  // Depth first, so that few results wait at once and most are read by the next step.
  void order(const std::vector<Task>& targets) {
    tasks_.clear(), last_read_.clear();
    std::unordered_map<int, size_t> next_argument;
    for (const Task& target : targets) {
      for (std::vector<int> path{target.node}; !path.empty();) {
        const Node& node = graph_.nodes[path.back()];
        const size_t next = node.is_leaf() || values_[path.back()] >= 0 ? SIZE_MAX : next_argument[path.back()]++;
        if (next == node.arguments.size()) tasks_.push_back({path.back()});
        next < node.arguments.size() ? path.push_back(node.arguments[next]) : path.pop_back();
      }
      tasks_.push_back(target);
    }
    for (size_t k = 0; k < tasks_.size(); ++k) {
      for (const int node : reads(tasks_[k])) last_read_[node] = k;
    }
  }

  // A result that is still to be read where the program ends becomes an output of it.
  size_t end_of_program(size_t begin) const {
    std::set<int> inputs, constants, live;
    size_t end = begin + 1, outputs = 0, parameters = 1;  // a program always has the constant 1
    for (size_t k = begin; k < std::min(tasks_.size(), begin + Program::kMostSteps) && !stands_alone(tasks_[k]); ++k) {
      const Task& task = tasks_[k];
      const Node& own = graph_.nodes[task.node];
      for (const int node : reads(task)) {
        if (values_[node] >= 0) inputs.insert(node);
        if (graph_.nodes[node].kind == Node::kConstant) constants.insert(node);
        if (last_read_.at(node) == k) live.erase(node);
      }
      if (task.value < 0) live.insert(task.node), parameters += own.rule->info.parameter_count() > 1 ? 2 : 0;
      outputs += task.value >= 0;
      if (inputs.size() > Program::kMostInputs || constants.size() + parameters > Program::kMostConstants ||
          live.size() + 1 > Program::kMostTemporaries)  // the last output may have to wait in one
        break;
      if (outputs + live.size() <= Program::kMostOutputs) end = k + 1;
    }
    return end;
  }

  Launch launch(size_t begin, size_t end) {
    const c10::ArrayRef<Task> tasks = c10::ArrayRef(tasks_).slice(begin, end - begin);
    Launch launch{};
    std::vector<int> inputs, operations, outputs;
    std::vector<Task> written;
    for (const Task& task : tasks) {
      for (const int node : reads(task)) {
        if (values_[node] >= 0 && !std::ranges::count(inputs, node)) inputs.push_back(node);
      }
      if (task.value < 0) operations.push_back(task.node);
      if (task.value < 0 && last_read_[task.node] >= end) written.push_back({task.node, new_value()});
    }
    if (stands_alone(tasks[0])) {
      launch = as_one_kernel(graph_, written, values_).value();
      values_[written[0].node] = written[0].value;
      return launch;
    }
    for (const int node : inputs) launch.inputs.push_back({values_[node]});
    for (const auto& [node, value] : written) values_[node] = value;
    std::ranges::copy_if(tasks, std::back_inserter(written), [](const Task& task) { return task.value >= 0; });
    for (const auto& [node, value] : written) outputs.push_back(node), launch.outputs.push_back(value);
    launch.program = std::make_unique<Program>(lower(graph_, inputs, operations, outputs));
    return launch;
  }

  const Graph graph_;
  std::vector<Launch>& launches_;
  const bool only_programs_;
  std::vector<int> values_;  // of each node, or -1 if no launch so far has written it
  int intermediates_ = 0;
  std::vector<Task> tasks_;
  std::unordered_map<int, size_t> last_read_;  // of each node, among the tasks
};

// A launch can sum in only one way. The outputs that are not summed join the last group, at its end.
std::vector<std::vector<int>> outputs_by_sum(const Graph& graph) {
  std::map<uint64_t, std::vector<int>> by_sum;
  for (size_t k = 0; k < graph.outputs.size(); ++k) by_sum[graph.outputs[k].sum.summed].push_back(k);
  const std::vector<int> whole = std::move(by_sum[0]);
  std::vector<std::vector<int>> groups;
  for (const auto& [summed, outputs] : by_sum) {
    if (summed != 0 || by_sum.size() == 1) groups.push_back(outputs);
  }
  groups.back().insert(groups.back().end(), whole.begin(), whole.end());
  return groups;
}

std::vector<Task> targets_of(const Graph& graph, const std::vector<int>& outputs) {
  std::vector<Task> targets;
  for (const int k : outputs) targets.push_back({graph.outputs[k].node, int(graph.input_count()) + k});
  return targets;
}

// A summing kernel exists only for the gradients of several operands. That of a product also serves for a plain sum.
std::optional<Launch> with_own_kernel(const Graph& graph, const std::vector<int>& outputs) {
  const std::vector<Task> targets = targets_of(graph, outputs);
  const bool sums = graph.outputs[outputs[0]].sum.summed;
  if (sums && targets.size() == 1 && graph.nodes[targets[0].node].kind == Node::kInput) {
    return Launch{{{targets[0].node}, {-1, 1}, {-1, 1}}, {targets[0].value}, {}, &rule_named("mul"), rules::kBackwardX};
  }
  std::optional<Launch> launch = as_one_kernel(graph, targets, values_of_inputs(graph));
  const bool can_sum = launch && launch->grad_mask != rules::kForward && launch->rule->info.operand_count() > 1;
  const bool has_shortcut = launch && launch->rule->shortcut && launch->inputs.back().value < 0;
  return (sums && !can_sum) || has_shortcut ? std::nullopt : std::move(launch);
}

}  // namespace

Schedule schedule(const Graph& graph, c10::ArrayRef<uint64_t> dims) {
  Schedule schedule;
  Splitter splitter(simplify(graph), schedule.launches);
  bool must_hoist = !dims.empty();
  for (const std::vector<int>& outputs : outputs_by_sum(graph)) {
    if (std::optional<Launch> launch = with_own_kernel(graph, outputs)) {
      schedule.launches.push_back(std::move(*launch));
      continue;
    }
    if (std::exchange(must_hoist, false)) {
      for (const Invariants& invariants : find_invariants(splitter.graph(), dims)) splitter.hoist(invariants);
    }
    splitter.add(targets_of(splitter.graph(), outputs));
  }
  schedule.last_reader.resize(splitter.value_count());
  for (size_t k = 0; k < schedule.launches.size(); ++k) {
    for (const Launch::Input& input : schedule.launches[k].inputs) {
      if (input.value >= 0) schedule.last_reader[input.value] = k;
    }
  }
  return schedule;
}

std::vector<Launch> as_programs(const Graph& graph) {
  std::vector<Launch> launches;
  Splitter splitter(simplify(graph), launches, /*only_programs=*/true);
  splitter.add(targets_of(splitter.graph(), outputs_by_sum(graph)[0]));
  return launches;
}

}  // namespace gradops::ops::graph
