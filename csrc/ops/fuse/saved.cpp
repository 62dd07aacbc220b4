#include "ops/fuse/saved.h"

#include "ops/autograd/modes.h"

namespace gradops::ops::fuse {

Tensor alias_of(const Tensor& x, const torch::autograd::Edge& edge) {
  const c10::impl::ExcludeDispatchKeyGuard guard(c10::autograd_dispatch_keyset);  // or it would count as `.data`
  Tensor alias(x.unsafeGetTensorImpl()->shallow_copy_and_detach(x.unsafeGetTensorImpl()->version_counter(), true));
  if (edge.is_valid()) torch::autograd::impl::set_gradient_edge(alias, edge);
  return alias;
}

Tensor SavedInputs::add(const Tensor& x, const torch::autograd::Edge& edge) {
  if (all_.size() == all_.capacity())
    all_.erase(std::remove_if(all_.begin(), all_.end(), [](const Entry& y) { return y.alias.expired(); }), all_.end());
  Tensor alias = alias_of(x, edge);
  all_.push_back({x.storage().unsafeGetStorageImpl(), decltype(Entry::alias)(alias.getIntrusivePtr())});
  return alias;
}

void SavedInputs::copy_those_in(const c10::Storage& storage) {
  for (Entry& entry : all_) {
    const auto alias =
        entry.storage == storage.unsafeGetStorageImpl() ? entry.alias.lock() : Tensor().getIntrusivePtr();
    if (!alias) continue;
    const at::AutoDispatchBelowADInplaceOrView guard;
    const c10::InferenceMode ordinary_tensors(false);
    const Tensor copy = alias_of(Tensor(alias), {}).clone();
    alias->set_storage_keep_dtype(copy.storage());
    alias->set_sizes_and_strides(copy.sizes(), copy.strides(), 0);
    alias->set_version_counter(c10::VariableVersion(alias->version_counter().current_version()));
    entry.storage = nullptr;
  }
}

}  // namespace gradops::ops::fuse
