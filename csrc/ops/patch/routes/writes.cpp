#include "ops/patch/routes/writes.h"

#include <ATen/ops/resolve_conj_native.h>

#include "ops/core/registration.h"
#include "ops/patch/stabilize/record.h"

namespace gradops::ops::patch {
namespace writing {

using c10::DispatchKey, c10::DispatchKeySet;

std::atomic<WriteListener> listener = nullptr;

// Each call passes BackendSelect, before its version is counted. A thread that is within the op skips that key until
// the kernel is in place, so this needs no lock.
void listen(const std::string& space, bool (*writes)(const c10::FunctionSchema&, const c10::Argument&),
            WriteListener tell) {
  auto& library = *new torch::Library(torch::Library::IMPL, space, std::nullopt, __FILE__, __LINE__);  // for good
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto op = name.getNamespace() == space ? c10::Dispatcher::singleton().findSchema(name) : std::nullopt;
    if (!op || op->hasKernelForDispatchKey(DispatchKey::BackendSelect) ||
        op->hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd) ||
        !op->hasComputedKernelForDispatchKey(DispatchKey::CPU))
      continue;
    const std::vector<c10::Argument>& arguments = op->schema().arguments();
    std::vector<size_t> from_end;
    for (size_t k = 0; k < arguments.size(); ++k) {
      if (writes(op->schema(), arguments[k])) from_end.push_back(arguments.size() - k);
    }
    if (from_end.empty()) continue;
    library.impl(toString(name).c_str(), boxed(DispatchKey::BackendSelect, [=](DispatchKeySet keys, Stack& stack) {
                   for (const size_t k : from_end) {
                     (stack.end() - k)->visit([=](const IValue& x) {
                       return x.isTensor() ? (tell(x.toTensor()), true) : !x.isList();
                     });
                   }
                   op->redispatchBoxed(keys & DispatchKeySet(DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect),
                                       &stack);
                 }));
  }
}

// batch_norm does not declare its writes.
bool is_written(const c10::FunctionSchema&, const c10::Argument& x) {
  return (x.alias_info() && x.alias_info()->isWrite()) || x.name().starts_with("running_");
}

// numpy() calls it.
Tensor resolve_conj(const Tensor& x) { return announce_write(x), at::native::resolve_conj(x); }

}  // namespace writing

void listen_to_collectives() {
  writing::listen(
      "c10d", [](const c10::FunctionSchema& schema, const c10::Argument&) { return schema.name().ends_with("_"); },
      [](const Tensor& x) { announce_write(x), stabilize::note_write(x); });
}

void listen_to_writes(WriteListener listener) {
  if (writing::listener.load(std::memory_order_relaxed) || writing::listener.exchange(listener)) return;
  for (const char* space : {"aten", "gradops"}) writing::listen(space, writing::is_written, listener);
  auto& library = *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::AutogradCPU, __FILE__, __LINE__);
  library.impl("resolve_conj", TORCH_FN(writing::resolve_conj));
}

void announce_write(const Tensor& x) {
  if (const WriteListener listener = writing::listener.load(std::memory_order_relaxed)) listener(x);
}

}  // namespace gradops::ops::patch
