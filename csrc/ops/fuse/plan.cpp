#include "ops/fuse/plan.h"

#include <map>
#include <ranges>
#include <set>

#include "ops/fuse/formulas.h"
#include "ops/fuse/runs.h"
#include "ops/pointwise/cache.h"
#include "ops/singular/node_kinds.h"

namespace gradops::ops::fuse {
namespace planning {

// A value is a *border* if no run computes it for its own use: others take it as an input.
class Planner {
 public:
  Planner(const Tape& tape, bool stabilizes) : tape_(tape), formulas_(tape, stabilizes), places_(tape.values.size()) {}

  Plan plan() {
    find_borders();
    find_levels();
    assign();
    std::ranges::sort(groups_, {}, [](const Group& x) { return std::tuple(x.level, !x.is_early, x.results[0]); });
    Plan plan;
    for (Group& group : groups_) {
      std::ranges::reverse(group.members), std::ranges::reverse(group.results);
      const Treatment& last = formulas_[group.members.back()];
      const bool gains = group.members.size() > 1 || last.stable || last.symptom;
      plan.runs.push_back(gains ? run_of(tape_, formulas_, group.members, group.results, inputs_of(group))
                                : Run{.results = group.results, .reason_to_keep = last.reason_to_keep});
    }
    return plan;
  }

 private:
  struct Place {
    bool is_needed = false, is_border = false, is_kept = false, has_source = false;
    std::vector<int> reads;           // values
    int level = 0;                    // the most borders on a path to it
    std::set<int> histories, leaves;  // behind it: autograd's nodes, and the inputs that have none
    std::set<int> readers;            // the groups that compute it for themselves
  };

  struct Group {
    int level, domain;
    bool is_double, is_early;  // the latter if runs of its own level read it
    std::vector<int> members, results;
  };

  struct Shared {
    int group;
    std::set<int> leaves;
  };

  void find_reads(int node, Place& place) const {
    const graph::Rule* rule = tape_.nodes[node].rule;
    place.has_source |= rule && singular::singularity_of(*rule);
    for (const int argument : tape_.nodes[node].arguments) read(argument, place);
  }

  void read(int node, Place& place) const {
    formulas_.value_of(node) < 0 ? find_reads(node, place) : place.reads.push_back(formulas_.value_of(node));
  }

  // The gradient of a wanted value must pass through it, so that hooks and torch.autograd.grad see all of it.
  void find_borders() {
    for (size_t k = places_.size(); k-- > 0;) {
      const Value& value = tape_.values[k];
      Place& place = places_[k];
      if (value.is_input || !(place.is_needed |= value.is_wanted)) continue;
      const bool is_alias = tape_.nodes[value.node].kind == Node::kStopGradient;
      place.is_kept = formulas_[k].reason_to_keep || (value.is_wanted && is_alias);
      place.is_border |= place.is_kept || value.sum.summed || (value.is_wanted && value.requires_grad);
      std::vector<int> leaves;
      if (formulas_[k].stable) Formulas::find_nodes(*formulas_[k].stable, leaves), place.has_source = true;
      for (const int leaf : leaves) read(leaf, place);
      if (!formulas_[k].stable) find_reads(value.node, place);
      for (const int operand : place.reads) {
        const Value& other = tape_.values[operand];
        places_[operand].is_needed = true;
        places_[operand].is_border |= place.is_kept || other.is_double != value.is_double ||
                                      (other.type == at::kDouble) != (other.is_double && other.type != at::kBool) ||
                                      tape_.shapes[other.shape].device != tape_.shapes[value.domain].device;
      }
    }
  }

  void find_levels() {
    for (size_t k = 0; k < places_.size(); ++k) {
      Place& place = places_[k];
      for (const int operand : place.reads) {
        const Value& value = tape_.values[operand];
        const Place& other = places_[operand];
        place.level = std::max(place.level, other.level + (other.is_border && !value.is_input));
        if (!tape_.values[k].requires_grad || !value.requires_grad) continue;
        if (value.is_input && value.history) place.histories.insert(-value.history);
        if (value.is_input && !value.history) place.leaves.insert(operand);
        if (!value.is_input && other.is_border) place.histories.insert(operand);
        if (value.is_input || other.is_border) continue;
        place.histories.insert(other.histories.begin(), other.histories.end());
        place.leaves.insert(other.leaves.begin(), other.leaves.end());
        place.has_source |= other.has_source;
      }
    }
  }

  int new_group(int k, bool is_early) {
    groups_.push_back({places_[k].level, tape_.values[k].domain, tape_.values[k].is_double, is_early});
    return groups_.size() - 1;
  }

  // A backward pass runs and frees all that lies behind a node. So results share one only if the same lies behind them.
  // On a GPU, a source gets its witnesses through one output.
  int group_of_result(int k) {
    const Value& value = tape_.values[k];
    const Place& place = places_[k];
    if (place.is_kept || (value.is_blind && value.requires_grad && place.has_source)) return new_group(k, false);
    auto& candidates = shared_[{place.level, value.domain, value.is_double, place.histories}];
    const auto is_connected = [&](const Shared& x) {
      return !place.histories.empty() || place.leaves.empty() || x.leaves.empty() ||
             std::ranges::any_of(place.leaves, [&](int leaf) { return x.leaves.contains(leaf); });
    };
    auto found = std::ranges::find_if(candidates, is_connected);
    if (found == candidates.end()) found = candidates.insert(found, {new_group(k, false)});
    found->leaves.insert(place.leaves.begin(), place.leaves.end());
    return found->group;
  }

  // From the last value back. One that several runs read is computed once, by a run of its own.
  void assign() {
    for (int k = places_.size(); k-- > 0;) {
      const Value& value = tape_.values[k];
      const Place& place = places_[k];
      if (value.is_input || !place.is_needed) continue;
      const bool is_alone = place.is_border || place.readers.empty();
      const bool joins = !is_alone && place.readers.size() == 1 &&
                         (!value.is_wanted || (groups_[*place.readers.begin()].domain == value.domain));
      const int group = is_alone ? group_of_result(k) : joins ? *place.readers.begin() : new_group(k, true);
      groups_[group].members.push_back(k);
      if (!joins || value.is_wanted) groups_[group].results.push_back(k);
      for (const int operand : place.reads) places_[operand].readers.insert(group);
    }
  }

  std::vector<Run::Input> inputs_of(const Group& group) const {
    std::vector<Run::Input> inputs;
    std::set<int> connected(group.results.begin(), group.results.end());
    for (const int member : group.members | std::views::reverse) {
      if (connected.contains(member) && tape_.values[member].requires_grad)
        connected.insert(places_[member].reads.begin(), places_[member].reads.end());
    }
    for (const int member : group.members) {
      for (const int operand : places_[member].reads) {
        if (!std::ranges::binary_search(group.members, operand) &&
            !std::ranges::count(inputs, operand, &Run::Input::source))
          inputs.push_back({operand, connected.contains(operand) && tape_.values[operand].requires_grad});
      }
    }
    return inputs;
  }

  const Tape& tape_;
  const Formulas formulas_;
  std::vector<Place> places_;  // of each value
  std::vector<Group> groups_;
  std::map<std::tuple<int, int, bool, std::set<int>>, std::vector<Shared>> shared_;
};

}  // namespace planning

size_t Plan::weight() const {
  size_t bytes = 1024;
  for (const Run& run : runs) bytes += 512 + (run.op ? 3 * run.op->weight() : 0);
  return bytes;
}

std::shared_ptr<const Plan> plan_for(const Tape& tape, bool stabilizes) {
  thread_local pointwise::CacheByWords<Plan> plans;
  thread_local pointwise::Words key;
  key.assign({uint64_t{stabilizes}, tape.nodes.size()});
  for (const Node& node : tape.nodes) {
    key.push_back(node.kind | (node.rule ? node.rule->number : 0) << 8 | node.arguments.size() << 24);
    if (node.is_leaf()) key.push_back(std::bit_cast<uint64_t>(node.constant));
    for (size_t k = 0; k < node.arguments.size(); k += 2)
      key.push_back(node.arguments[k] | uint64_t(k + 1 < node.arguments.size() ? node.arguments[k + 1] : 0) << 32);
  }
  for (const Traits& traits : tape.values) {
    const auto words = std::bit_cast<std::array<uint64_t, sizeof(Traits) / 8>>(traits);
    key.append(words.begin(), words.end());
  }
  for (const Shape& shape : tape.shapes) key.push_back(uint8_t(shape.device.index()));
  return plans.find(key, [&] { return std::make_shared<Plan>(planning::Planner(tape, stabilizes).plan()); });
}

}  // namespace gradops::ops::fuse
