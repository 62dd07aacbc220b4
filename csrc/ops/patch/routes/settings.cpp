#include "ops/patch/routes/settings.h"

#include <ATen/ThreadLocalPythonObjects.h>
#include <torch/csrc/autograd/graph_task.h>

#include <mutex>
#include <set>
#include <sstream>

#include "backends/cuda/run.h"
#include "ops/core/op.h"

namespace gradops::ops::patch {
namespace {

using ThreadLocals = at::impl::ThreadLocalPythonObjects;
constexpr const char* kKey = "gradops.patch";

std::atomic<uint64_t> changes = 1;

// Never freed. A program has few distinct settings.
const std::shared_ptr<Settings>& interned(const std::string& words) {
  static auto* all = new std::unordered_map<std::string, std::shared_ptr<Settings>>;
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  std::shared_ptr<Settings>& found = (*all)[words];
  if (!found) found = std::make_shared<Settings>(words);
  return found;
}

struct Situation {
  uint64_t changes;
  std::pair<uint64_t, uint64_t> context;
  int backward_pass;
  bool operator==(const Situation&) const = default;
};

struct Cache {
  Situation situation;
  const Settings* settings;
  bool is_of_block = false;  // of this thread, so that they hold in its backward passes too
};
thread_local Cache cache;
thread_local std::shared_ptr<Tally> tally;

Situation situation() { return {changes.load(), interpreter.context(), torch::autograd::get_current_graph_task_id()}; }

// A backward pass may run in the engine's own threads. They inherit the settings of the thread that started it.
GRADOPS_RARE const Settings& refresh(const Situation& now, std::optional<std::string> known = {},
                                     std::shared_ptr<Tally> of_known = {}) {
  const bool in_backward = now.backward_pass >= 0, may_inherit = in_backward && ThreadLocals::contains(kKey);
  const Answer answer =
      known || !now.context.first ? Answer{known, true, std::move(of_known)} : interpreter.find_settings(may_inherit);
  const bool inherits = may_inherit && !answer.settings;
  const auto settings =
      inherits ? std::static_pointer_cast<Settings>(ThreadLocals::get(kKey)) : interned(answer.settings.value_or(""));
  tally = answer.tally;
  // The engine copies each entry for each node. It has threads only for GPUs, so a build without them leaves none.
  if (!in_backward && backends::cuda::kBuilt) ThreadLocals::set(kKey, settings);
  cache = {answer.may_be_cached ? now : Situation{}, settings.get(),
           answer.may_be_cached && answer.settings && (known || may_inherit) && now.context.first};
  return *settings;
}

// Spelled as Python spells them.
const Settings& default_settings() {
  static const Settings& settings = *interned([] {
    std::set<std::string> names;
    for (const RoutedOp& op : routed_ops()) {
      if (!op.is_only_on_request) names.insert(op.name);
    }
    return c10::Join(" ", names) + " stable";
  }());
  return settings;
}

}  // namespace

Settings::Settings(const std::string& words) : SafePyObject(nullptr, nullptr), words(words) {
  std::istringstream stream(words);
  const std::vector<std::string> given(std::istream_iterator<std::string>(stream), {});
  const auto has = [&](const std::string& word) { return std::ranges::count(given, word) > 0; };
  for (const RoutedOp& op : routed_ops()) routes.push_back(has(op.name));
  is_exact = has("exact");
  is_named = has("named");
  is_stable = has("stable");
}

Tally::Tally()
    : counts([] {
        static const size_t ops = routed_ops().size();
        return ops;
      }()) {}

void count_call(size_t op, Fate fate) {
  if (tally) tally->counts[op][size_t(fate)].fetch_add(1, std::memory_order_relaxed);
}

const Settings& settings_in_force() {
  if (PatchedByDefault::depth && !(activity.load(std::memory_order_relaxed) & 1))
    return tally.reset(), default_settings();
  const Situation now = situation();
  if (cache.is_of_block) cache.situation.backward_pass = now.backward_pass;
  const Settings& own = cache.situation == now ? *cache.settings : refresh(now);
  return PatchedByDefault::depth && !tally && own.words.empty() ? default_settings() : own;
}

GRADOPS_HOT void settings_changed(bool nothing_is_left, std::optional<std::string_view> known,
                                  std::shared_ptr<Tally> of_known) {
  ++changes;
  nothing_is_left ? activity &= ~uint64_t{1} : activity |= 1;
  // With CUDA, a backward pass that follows at once must find the settings to inherit.
  if (!known && !backends::cuda::kBuilt) return;
  if (!backends::cuda::kBuilt && cache.settings && cache.settings->words == known) {
    cache.situation = situation(), cache.is_of_block = true;  // as in a loop that opens a block for each step
    tally = std::move(of_known);
  } else {
    refresh(situation(), nothing_is_left ? "" : std::optional<std::string>(known), std::move(of_known));
    cache.is_of_block &= !nothing_is_left;
  }
}

void count_python_call(size_t op, bool is_routed) {
  if (is_idle()) return;
  const bool is_chosen = settings_in_force().routes.at(op);
  count_call(op, is_routed ? Fate::kRouted : is_chosen ? Fate::kOtherArguments : Fate::kNotChosen);
}

const std::string& words_in_force() { return is_idle() ? interned("")->words : settings_in_force().words; }

}  // namespace gradops::ops::patch
