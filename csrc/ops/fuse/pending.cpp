#include "ops/fuse/pending.h"

#include "ops/fuse/recorder.h"

namespace gradops::ops::fuse {

PendingTensor::PendingTensor(std::shared_ptr<Recorder> recorder, int value, at::ScalarType type, c10::Device device)
    : TensorImpl(c10::DispatchKeySet(device.is_cpu() ? c10::DispatchKey::CPU : c10::DispatchKey::CUDA),
                 c10::scalarTypeToTypeMeta(type), device),
      recorder(std::move(recorder)),
      value(value) {}

void PendingTensor::force() const {
  if (!is_pending_.load(std::memory_order_acquire)) return;
  recorder->settle("a use of a tensor's memory");
  TORCH_CHECK(!is_pending_, "gradops.fuse: this tensor has no values, because the ops that were to compute it failed");
}

void PendingTensor::fill(const Tensor& computed) {
  const TensorImpl& source = *computed.unsafeGetTensorImpl();
  storage_ = source.storage(), storage_offset_ = source.storage_offset();
  if (!is_inference()) version_counter_ = source.version_counter();
  if (const auto record = source.get_backend_meta_intrusive_ptr()) set_backend_meta(record);
  is_pending_.store(false, std::memory_order_release);
}

}  // namespace gradops::ops::fuse
