// Takes the matrix products of the CPU from torch, where multipliers.h has something faster.
#pragma once

#include <torch/library.h>

namespace gradops::ops::patch {

void add_for_products(torch::Library& library);

}  // namespace gradops::ops::patch
