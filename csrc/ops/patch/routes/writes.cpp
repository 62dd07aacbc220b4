#include "ops/patch/routes/writes.h"

#include <ATen/ops/resolve_conj_native.h>

#include "ops/core/registration.h"
#include "ops/patch/routes/saved.h"
#include "ops/patch/stabilize/record.h"

namespace gradops::ops::patch {
namespace writing {

using c10::DispatchKey, c10::DispatchKeySet;

// Each call passes BackendSelect, before its version is counted. A thread that is within the op skips that key until
// the kernel is in place, so this needs no lock.
void listen(const std::string& space, bool (*writes)(const c10::FunctionSchema&, const c10::Argument&),
            void (*tell)(const Tensor&)) {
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

// numpy() calls it.
Tensor resolve_conj(const Tensor& x) { return copy_before_write(x), at::native::resolve_conj(x); }

}  // namespace writing

bool is_written(const c10::Argument& x) {
  return (x.alias_info() && x.alias_info()->isWrite()) || x.name().starts_with("running_");
}

void listen_to_collectives() {
  writing::listen(
      "c10d", [](const c10::FunctionSchema& schema, const c10::Argument&) { return schema.name().ends_with("_"); },
      [](const Tensor& x) { copy_before_write(x), stabilize::note_write(x); });
}

void listen_to_writes() {
  static std::atomic<bool> has_begun = false;
  if (has_begun.load(std::memory_order_relaxed) || has_begun.exchange(true)) return;
  const auto writes = [](const c10::FunctionSchema&, const c10::Argument& x) { return is_written(x); };
  for (const char* space : {"aten", "gradops"}) writing::listen(space, writes, copy_before_write);
  auto& library = *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::AutogradCPU, __FILE__, __LINE__);
  library.impl("resolve_conj", TORCH_FN(writing::resolve_conj));
}

}  // namespace gradops::ops::patch
