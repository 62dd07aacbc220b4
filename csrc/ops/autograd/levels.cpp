#include "ops/autograd/levels.h"

#include "ops/autograd/modes.h"
#include "ops/core/registration.h"

namespace gradops::ops::inline autograd {

static std::optional<c10::OperatorHandle> levels_op;

int64_t levels_of(const Tensor& x) {
  if (!x.defined()) return 0;
  Stack stack{x};
  levels_op->callBoxed(stack);
  return stack[0].toInt();
}

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  using enum c10::DispatchKey;
  levels_op = declare(library, "_levels_of(Tensor x) -> int");
  const auto implement = [&](c10::DispatchKey key, int64_t (*levels)(const Tensor&)) {
    library.impl("_levels_of", boxed(key, [levels](c10::DispatchKeySet, Stack& stack) {
                   stack.back() = levels(stack.back().toTensor());
                 }));
  };
  implement(CompositeExplicitAutograd, [](const Tensor&) -> int64_t { return 0; });
  implement(Autograd, [](const Tensor& x) {
    const int own = x.defined() ? is_recorded(x) | 3 * has_tangent(x) : 0;
    const at::AutoDispatchBelowADInplaceOrView guard;
    const int64_t outer = is_within_transform() ? levels_of(x) : 0;
    return own << 1 | (outer & ~kIsBatched) << 2 | (outer & kIsBatched);
  });
  implement(FuncTorchBatched, [](const Tensor& x) {
    const c10::impl::ExcludeDispatchKeyGuard below_vmap(FuncTorchBatched);
    const auto* batched = at::functorch::maybeGetBatchedImpl(x);
    return batched ? levels_of(batched->value()) | kIsBatched : levels_of(x);
  });
}

}  // namespace gradops::ops::inline autograd
