// Which calls the patch routes on a GPU. The adapters' own thresholds were tuned on a CPU.
#pragma once

#include "ops/autograd/modes.h"
#include "ops/patch/routes/route.h"

namespace gradops::ops::patch {

// For a call with a tensor on a GPU.
bool is_routed_on_gpu(const Route& route, const Settings& settings, Arguments arguments);

}  // namespace gradops::ops::patch
