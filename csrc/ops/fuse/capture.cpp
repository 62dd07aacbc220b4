// The kernel that sees every op that a fused function calls.
#include <c10/util/ScopeExit.h>

#include "ops/fuse/entry.h"
#include "ops/fuse/pending.h"
#include "ops/fuse/recorder.h"
#include "ops/fuse/trace.h"
#include "ops/patch/intercept/offer.h"
#include "ops/patch/routes/saved.h"
#include "ops/pointwise/lists.h"

namespace gradops::ops::fuse {
namespace capturing {

Tensor defer_graph(Recorder& recorder, const c10::OperatorHandle& op, Arguments given) {
  const pointwise::GraphOp::Pointer graph = pointwise::GraphOp::of_text(given[2].toStringView());
  const std::optional<Translation> translation = translation_of(*graph);
  return translation ? recorder.defer(*translation, op, graph, pointwise::operands_among(*graph, given)) : Tensor();
}

void prepare(Recorder& recorder, const Entry& entry, Arguments arguments) {
  if (recorder.is_empty() && !patch::has_copies_on_write()) return;
  const c10::impl::ExcludeDispatchKeyGuard guard(kKey);
  const auto for_each_tensor = [&](auto visit) {
    for (size_t k = 0; k < arguments.size(); ++k) {
      for (const IValue& x : arguments[k].isList() ? arguments[k].toListRef() : Arguments(arguments[k])) {
        if (x.isTensor() && x.toTensor().defined()) visit(x.toTensor(), k);
      }
    }
  };
  bool settles = entry.settles;
  for_each_tensor([&](const Tensor& x, size_t k) {
    if (entry.writes[k] && is_ordinary(x)) recorder.prepare_write(x, entry.name);
    if (PendingTensor::of(x) && entry.may_continue && !entry.reads_only_shapes) recorder.note_passed_on(x);
    settles |= !is_ordinary(x) || (PendingTensor::of(x) && !entry.reads_only_shapes);  // a wrapper may hide one
  });
  if (settles) recorder.settle(entry.name);
}

void intercept(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  if (Trace::current) return Trace::current->intercept(op, *stack);
  keys = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kKey);
  if (Recorder* recorder = Recorder::current) {
    const Entry& entry = entry_of(op);
    const Arguments arguments = torch::jit::last(*stack, entry.writes.size());
    const auto is_usual = [](const IValue& x) { return !x.isTensor() || is_ordinary(x.toTensor()); };
    const bool is_elementwise = entry.translation || entry.is_spelling || entry.is_graph;
    const bool is_at_home = recorder->surroundings.are_present();
    if (is_elementwise && is_at_home && std::ranges::all_of(arguments, is_usual)) {
      // Autocast calls the op again, after its casts.
      const c10::DispatchKey next = keys.highestPriorityTypeId();
      if (c10::autocast_dispatch_keyset.has(next)) return op.redispatchBoxed(keys, stack);
      Tensor result = entry.is_graph      ? defer_graph(*recorder, op, arguments)
                      : entry.translation ? recorder->defer(*entry.translation, op, nullptr, arguments)
                                          : Tensor();
      if (result.defined()) {
        torch::jit::drop(*stack, arguments.size());
        entry.is_graph ? stack->emplace_back(c10::List<Tensor>{std::move(result)})
                       : stack->emplace_back(std::move(result));
        return;
      }
      if (entry.is_spelling && !entry.translation &&
          c10::getAutogradRelatedKeySetFromBackend(keys.highestBackendKey()).has(next))
        return op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, *stack);
    }
    if (!is_at_home) recorder->settle(entry.name);
    prepare(*recorder, entry, arguments);
  }
  const c10::impl::ExcludeDispatchKeyGuard guard(kKey);
  op.redispatchBoxed(keys, stack);
}

TORCH_LIBRARY_IMPL(_, TESTING_ONLY_GenericWrapper, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<intercept>());
}

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  library.def("_rethrow() -> ()", [] {
    if (error_to_rethrow) std::rethrow_exception(std::exchange(error_to_rethrow, nullptr));
  });
}

// A tape keeps its room from call to call.
thread_local Tape spare;

}  // namespace capturing

struct Fusing::State {
  explicit State(const Listener* listener) : recorder(std::make_shared<Recorder>(listener)) {
    std::swap(recorder->tape, capturing::spare);
    Recorder::current = recorder.get();
  }
  ~State() {
    Recorder::current = outer;
    recorder->tape.clear();
    capturing::spare = std::exchange(recorder->tape, {});
  }

  Recorder* outer = Recorder::current;
  const c10::impl::LocalDispatchKeySet before = c10::impl::tls_local_dispatch_key_set();
  const c10::impl::ForceDispatchKeyGuard keys{before.included_.add(kKey), before.excluded_.remove(kKey)};
  const patch::PatchedByDefault patched;
  const std::shared_ptr<Recorder> recorder;
};

Fusing::Fusing(const Listener* listener) {
  Recorder* outer = Recorder::current;
  if (outer && !listener && outer->surroundings.are_present()) return;
  if (outer) outer->settle("another fused function");
  state_ = std::make_unique<State>(listener || !outer ? listener : outer->listener);
}

Fusing::~Fusing() = default;

bool Fusing::has_pending() const { return state_ && !state_->recorder->is_empty(); }
void Fusing::finish() { state_->recorder->settle(""); }

bool is_fusing() { return patch::activity.load(std::memory_order_relaxed) > 1; }

void settle(const char* cause) {
  if (Recorder::current) Recorder::current->settle(cause);
}

void without_fusing(const std::function<void()>& function) {
  Recorder* recorder = std::exchange(Recorder::current, nullptr);
  const auto restore = c10::make_scope_exit([=] { Recorder::current = recorder; });
  const c10::impl::ExcludeDispatchKeyGuard guard(kKey);
  function();
}

void with_trace(const std::function<void()>& function) {
  Trace trace;
  function();
}

bool is_tracing() { return Trace::current; }

void fuse_blindly(bool is_on) { Recorder::is_always_blind = is_on; }

}  // namespace gradops::ops::fuse
