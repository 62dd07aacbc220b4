// Factorisations that torch computes and gradops differentiates. A model may count on the signs of torch's vectors.
#include <ATen/ops/linalg_svd.h>

#include "ops/matrices/spectral.h"

namespace gradops::ops::matrices::torch_variants {

Tensors eigh(const Call& call) { return checked_eigh(call["a"], call.option("UPLO").toStringView()); }

Tensors svd(const Call& call) {
  const auto [u, values, vh] = at::linalg_svd(call["a"], call.option("full_matrices").toBool());
  return {values, u, vh};
}

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  define(library,
         {.name = "eigh_of_torch",
          .operands = {{"a", "nn"}},
          .outputs = {{"values", "n"}, {"vectors", "nn", {}, Slot::kByColumns}},
          .options = "str UPLO",
          .may_wait = true,
          .title = "gradops.linalg.eigh"},
         without_kernel(eigh), derivative_of_eigh());
  define(library,
         {.name = "svd_of_torch",
          .operands = {{"a", "mn"}},
          .outputs = {{"values", "<"}, {"u", "mM", {}, Slot::kByColumns}, {"vh", "Nn", {}, Slot::kByColumns}},
          .options = "bool full_matrices=True",
          .may_wait = true,
          .title = "gradops.linalg.svd"},
         without_kernel(svd), derivative_of_svd(/*moves_extra_columns=*/false));
}

}  // namespace gradops::ops::matrices::torch_variants
