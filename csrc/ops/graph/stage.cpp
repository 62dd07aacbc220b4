#include "ops/graph/stage.h"

#include <numeric>

#include "ops/graph/simplify.h"
#include "ops/graph/symbol.h"

namespace gradops::ops::graph {
namespace staging {

enum Place { kBefore, kWithin, kAfter, kNowhere };

std::vector<Place> places_of(const Graph& graph, size_t states, bool is_whole) {
  std::vector<bool> reads_state(graph.nodes.size()), is_needed(graph.nodes.size());
  for (size_t n = 0; n < graph.nodes.size(); ++n)
    reads_state[n] = n < states || std::ranges::any_of(graph.nodes[n].arguments, [&](int k) { return reads_state[k]; });
  for (size_t k = 0; k < states; ++k) is_needed[graph.outputs[k].node] = true;
  std::vector<Place> places(graph.nodes.size());
  for (size_t n = graph.nodes.size(); n-- > 0;) {
    for (const int argument : graph.nodes[n].arguments) is_needed[argument] = is_needed[argument] || is_needed[n];
    places[n] = graph.nodes[n].is_leaf() ? kNowhere
                : is_whole               ? kWithin
                : !reads_state[n]        ? kBefore
                : is_needed[n]           ? kWithin
                                         : kAfter;
  }
  return places;
}

}  // namespace staging

Stages stage(const Graph& step, size_t states, bool is_whole) {
  using namespace staging;
  const Graph graph = simplify(step);
  const std::vector<Place> places = places_of(graph, states, is_whole);
  Stages stages{.value_count = static_cast<int>(graph.input_count())};
  Stage* const all[] = {&stages.before, &stages.within, &stages.after};
  std::vector<int> values(graph.nodes.size(), -1), written[3];
  std::iota(values.begin(), values.begin() + graph.input_count(), 0);
  const auto write = [&](int node, Place place) {
    written[place].push_back(node), all[place]->outputs.push_back(stages.value_count);
    if (values[node] < 0 && (places[node] == place || place == kBefore)) values[node] = stages.value_count;
    return stages.value_count++;
  };
  for (size_t k = 0; k < graph.outputs.size(); ++k) {
    const int node = graph.outputs[k].node;
    stages.results.push_back(k < states          ? write(node, kWithin)
                             : values[node] >= 0 ? values[node]
                                                 : write(node, places[node] == kNowhere ? kBefore : places[node]));
  }
  const auto hand_over = [&](int node, Place reader) {
    if (values[node] < 0 && places[node] < reader) write(node, places[node]);
  };
  for (const int node : std::vector(written[kWithin])) hand_over(node, kWithin);
  for (size_t n = 0; n < graph.nodes.size(); ++n) {
    for (const int argument : graph.nodes[n].arguments) hand_over(argument, places[n]);
  }

  for (const Place place : {kBefore, kWithin, kAfter}) {
    if (written[place].empty()) continue;
    std::vector<bool> is_number(1 + stages.value_count);
    std::copy(graph.is_number.begin() + states, graph.is_number.end(), is_number.begin() + 1 + states);
    Builder builder(std::move(is_number));
    Symbols symbols;
    for (size_t n = 0; n < graph.nodes.size(); ++n) {
      const Node& node = graph.nodes[n];
      const bool is_own = places[n] == place || node.kind == Node::kConstant;
      symbols.push_back(is_own ? Symbol::like(node, arguments_of(node, symbols)) : Symbol::of_node(1 + values[n]));
    }
    std::vector<Output> outputs;
    for (const int node : written[place]) outputs.push_back({symbols[node].node()});
    std::vector<int> sources;
    all[place]->graph = builder.finish(std::move(outputs), &sources);
    for (const int source : c10::ArrayRef(sources).slice(1)) all[place]->inputs.push_back(source - 1);
  }
  return stages;
}

}  // namespace gradops::ops::graph
