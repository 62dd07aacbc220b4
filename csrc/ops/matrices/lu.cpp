// LU factors. They have no derivative: the ops that use them take the matrix too.
#include "ops/matrices/lu.h"

#include <ATen/ops/linalg_lu_factor_ex.h>

namespace gradops::ops::matrices {

Tensors factor_large(const Call& call) {
  const auto [lu, pivots, info] = at::linalg_lu_factor_ex(call["a"]);
  return {lu, pivots, info};
}

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  define(library, {.name = "lu", .operands = {{"a", "nn"}}, .outputs = {kLu, kPivots, kInfo}},
         by<kernels::matrices::Factor>(factor_large));
}

}  // namespace gradops::ops::matrices
