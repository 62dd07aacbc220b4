// The result of a call that has yet to run. It has its shape, strides, type and history, but no memory.
#pragma once

#include <atomic>

#include "ops/core/op.h"

namespace gradops::ops::fuse {

class Recorder;

// Code that asks for its memory, even without the dispatcher or in another thread, first has it computed.
class PendingTensor final : public c10::TensorImpl {
 public:
  PendingTensor(std::shared_ptr<Recorder> recorder, int value, at::ScalarType type, c10::Device device);

  // Null unless x is one, and is still pending.
  static PendingTensor* of(const Tensor& x) {
    auto* own =
        is_a<PendingTensor>(*x.unsafeGetTensorImpl()) ? static_cast<PendingTensor*>(x.unsafeGetTensorImpl()) : nullptr;
    return own && own->is_pending_.load(std::memory_order_acquire) ? own : nullptr;
  }

  void force() const;
  // Takes the memory of `computed`, which has the same layout, and its record.
  void fill(const Tensor& computed);

  bool has_storage() const override { return force(), TensorImpl::has_storage(); }
  const c10::Storage& storage() const override { return force(), TensorImpl::storage(); }
  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(const c10::VariableVersion& version,
                                                         bool may_change) const override {
    return force(), TensorImpl::shallow_copy_and_detach(version, may_change);
  }
  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(c10::VariableVersion&& version,
                                                         bool may_change) const override {
    return force(), TensorImpl::shallow_copy_and_detach(std::move(version), may_change);
  }

  const std::shared_ptr<Recorder> recorder;
  const int value;  // on its tape

 private:
  std::atomic<bool> is_pending_ = true;
};

}  // namespace gradops::ops::fuse
