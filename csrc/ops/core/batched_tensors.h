// The tensors of both of torch's vmaps.
#pragma once

#include <ATen/functorch/BatchedTensorImpl.h>
// The header above does not compile after this one.
#include <ATen/LegacyVmapTransforms.h>
