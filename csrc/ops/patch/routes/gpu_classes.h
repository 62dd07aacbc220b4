// Which calls the patch routes on a GPU. The adapters' own thresholds were tuned on a CPU.
#pragma once

#include "ops/patch/routes/route.h"

namespace gradops::ops::patch {

inline std::atomic<bool> takes_all_devices_for_gpus = false;

inline bool is_on_gpu(const Tensor& x) {
  return x.is_cuda() || takes_all_devices_for_gpus.load(std::memory_order_relaxed);
}

// For a call with a tensor on a GPU.
bool is_routed_on_gpu(const Route& route, const Settings& settings, Arguments arguments);

}  // namespace gradops::ops::patch
