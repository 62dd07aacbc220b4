// What the patch asks of Python, and offers to it. This header needs none of torch's.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

struct _object;  // PyObject

namespace gradops::ops::patch {

// What became of a call that the patch looked at.
enum class Fate { kRouted, kNotChosen, kOtherTensors, kOtherArguments };
constexpr size_t kFates = 4;

// The calls under one patch, by op and then by fate.
struct Tally {
  Tally();
  std::vector<std::array<std::atomic<uint64_t>, kFates>> counts;
};

// Settings travel as words: the names of the ops to route, "exact" for exact tails, "named" if `only` named them,
// and "stable" for stable formulas.
struct Answer {
  std::optional<std::string> settings;  // none if this thread is to inherit them
  bool may_be_cached;
  std::shared_ptr<Tally> tally;
};

struct Interpreter {
  // Differs for each Python thread and each switch of its asyncio task. Zero in a thread that runs no Python.
  std::pair<uint64_t, uint64_t> (*context)();
  Answer (*find_settings)(bool may_inherit);
  // Whether these tensors, of which some are subclasses or wrapped by torch.func, can run gradops' ops.
  bool (*accepts)(const std::vector<_object*>& tensors, bool may_be_sharded);
  void (*note_rewrite)(const char* formula, const char* cure);
};

// Registers the patch's kernels with ATen's ops. Returns the full names of the ops with routes, and of those that only
// formulas need. Call it once, at import: the dispatcher has no lock for a thread that is calling such an op.
std::pair<std::vector<std::string>, std::vector<std::string>> start_routing(Interpreter interpreter);

// After a block or an installation has begun or ended. `is_idle` if none is left in the whole process. `known`
// may give this thread's settings, to spare the question, and then comes with their tally.
void settings_changed(bool is_idle, std::optional<std::string_view> known, std::shared_ptr<Tally> tally);
const std::string& words_in_force();
// Of one of the routes that are written in Python. `op` is a place among routed_ops().
void count_python_call(size_t op, bool is_routed);

// +1 as a checkpoint begins to run its forward code again in this thread, and -1 as it ends.
void count_recomputation(int change);

// For the tests: gives products to our kernel, also on a CPU where it is no faster than torch.
inline std::atomic<bool> multiplies_anywhere = false;

bool is_compiler_tracing();
bool has_dispatch_mode();

// Under a compiler, only rows up to these lengths are routed. Inductor's norms overtake ours sooner than its softmax.
constexpr int kLongestCompiledSoftmax = 16, kLongestCompiledNorm = 4;

// One name that `only` and `skip` take.
struct RoutedOp {
  std::string name;
  std::string spellings;  // its other names, in torch and in gradops
  bool is_pointwise = false;
  // torch's values and gradients are as good, and its calls cost no more.
  bool is_only_on_request = false;
};

std::vector<RoutedOp> routed_ops();

// Calls that the patch treats alike on a GPU. gpu_classes.cpp has the table.
struct GpuClass {
  const char *name, *ops;  // with no ops, it takes all that are left
  bool is_routed;
  double speedup;  // the least that was measured, or 0
  bool has_better_gradient = false;
};

std::vector<GpuClass> gpu_classes();
// For the routes that are written in Python. A negative count stands for a symbolic one.
bool is_routed_on_device(bool is_cuda, const std::string& op, int64_t elements);
// For the tests and the benchmarks: the class of this thread's first call since it last asked.
std::optional<GpuClass> take_gpu_class();
void override_gpu_classes(bool routes_all, bool holds_for_all_devices);

}  // namespace gradops::ops::patch
