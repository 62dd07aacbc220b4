// Sends large float32 products on the CPU to the oneDNN inside torch, where that is faster than torch's BLAS.
#pragma once

#include <torch/library.h>

namespace gradops::ops::patch {

void add_for_products(torch::Library& library);

}  // namespace gradops::ops::patch
