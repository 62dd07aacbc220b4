#include "ops/patch/routes/saved.h"

#include <ATen/EmptyTensor.h>

#include "ops/autograd/modes.h"
#include "ops/core/call.h"
#include "ops/patch/routes/writes.h"

namespace gradops::ops::patch {
namespace saving {

using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
thread_local std::unordered_multimap<const c10::StorageImpl*, WeakTensor> aliases;
thread_local size_t next_purge = 0;

void copy_aliases_of(const c10::StorageImpl* storage) {
  while (const auto entry = aliases.extract(storage)) {
    const Tensor alias = Tensor::wrap_tensor_impl(entry.mapped().lock());
    if (!alias.defined() || !has_memory(alias)) continue;
    const Tensor copy = copy_of(alias, {});
    c10::TensorImpl& own = *alias.unsafeGetTensorImpl();
    own.set_storage_keep_dtype(copy.storage());
    own.set_sizes_and_strides(copy.sizes(), copy.strides(), 0);
    own.set_version_counter(c10::VariableVersion(own.version_counter().current_version()));
  }
}

}  // namespace saving

Tensor alias_of(const Tensor& x, const torch::autograd::Edge& edge) {
  const c10::impl::ExcludeDispatchKeyGuard guard(c10::autograd_dispatch_keyset);  // or it would count as `.data`
  Tensor alias(x.unsafeGetTensorImpl()->shallow_copy_and_detach(x.unsafeGetTensorImpl()->version_counter(), true));
  if (edge.is_valid()) torch::autograd::impl::set_gradient_edge(alias, edge);
  return alias;
}

Tensor copy_of(const Tensor& x, const torch::autograd::Edge& edge) {
  const c10::impl::ForceDispatchKeyGuard unseen(c10::default_included_set,
                                                c10::autograd_dispatch_keyset | c10::autocast_dispatch_keyset);
  const bool is_flat = x.is_cpu() && x.is_contiguous();
  const Tensor copy = is_flat ? at::detail::empty_cpu(x.sizes(), x.scalar_type()) : x.clone();
  if (is_flat) std::memcpy(copy.mutable_data_ptr(), x.const_data_ptr(), x.nbytes());
  if (edge.is_valid()) torch::autograd::impl::set_gradient_edge(copy, edge);
  return copy;
}

Tensor copy_on_write(const Tensor& x, const torch::autograd::Edge& edge) {
  using namespace saving;
  if (aliases.size() >= next_purge) {
    std::erase_if(aliases, [](const auto& entry) { return entry.second.expired(); });
    next_purge = 2 * aliases.size() + 4;
  }
  Tensor alias = alias_of(x, edge);
  aliases.emplace(x.storage().unsafeGetStorageImpl(), WeakTensor(alias.getIntrusivePtr()));
  listen_to_writes();
  return alias;
}

bool has_copies_on_write() { return !saving::aliases.empty(); }

void copy_before_write(const Tensor& x) {
  using namespace saving;
  if (aliases.empty() || !x.defined()) return;
  const c10::StorageImpl* storage = x.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
  copy_aliases_of(storage);
  // Through DLPack, two storages share their memory. The second cannot be resized.
  if (!storage || storage->resizable() || x.key_set().has(c10::DispatchKey::Python)) return;
  const auto* first = static_cast<const char*>(storage->data());
  c10::SmallVector<const c10::StorageImpl*, 2> shared;
  for (const auto& [other, weak] : aliases) {
    const auto alias = weak.lock();
    const auto* start = alias.defined() ? static_cast<const char*>(alias->storage().data()) : nullptr;
    if (start && start < first + storage->nbytes() && first < start + alias->storage().nbytes())
      shared.push_back(other);
  }
  std::ranges::for_each(shared, copy_aliases_of);
}

}  // namespace gradops::ops::patch
