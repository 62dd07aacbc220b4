// The size and the phase of a complex tensor: hypot and atan2 of its parts, which are views.
#include <ATen/SavedTensorHooks.h>
#include <ATen/ops/complex.h>
#include <ATen/ops/view_as_real.h>

#include "ops/autograd/function.h"
#include "ops/pointwise/spellings.h"

namespace gradops::ops::pointwise {
namespace {

// atan2 takes the imaginary part first.
Stack parts_of(const Tensor& z, bool is_turned) {
  Tensor pairs = at::view_as_real(z.resolve_conj());
  // The hooks of allow_mutation_on_saved_tensors would not notice a write to the view that starts one element later.
  if (at::SavedTensorDefaultHooks::get_hooks()) pairs = pairs.clone();
  const std::vector<Tensor> parts = pairs.unbind(-1);
  return {parts[is_turned], parts[!is_turned]};
}

void define_by_parts(torch::Library& library, const std::string& name, const std::string& rule, bool is_turned) {
  define_composite(library, c10::str("_complex_", name, "(Tensor z) -> Tensor"), [=](Stack given) -> Stack {
    return {kernel_op(rule).call(parts_of(given[0].toTensor(), is_turned))[0]};
  });
  const std::string schema = c10::str("_complex_", name, "_backward(Tensor grad, Tensor z) -> Tensor");
  define_composite(library, schema, [=](Stack given) -> Stack {
    TORCH_CHECK_TYPE(!given[0].toTensor().is_complex(), "gradops.", name, "_backward: grad must be real");
    Stack arguments = parts_of(given[1].toTensor(), is_turned);
    arguments.insert(arguments.begin(), given[0]);
    const Tensors gradients = kernel_op(c10::str("_", rule, "_backward_xy")).call(std::move(arguments));
    return {at::complex(gradients[is_turned], gradients[!is_turned])};
  });
}

}  // namespace

void define_complex(torch::Library& library) {
  define_by_parts(library, "abs", "hypot", /*is_turned=*/false);
  define_by_parts(library, "angle", "atan2", /*is_turned=*/true);
}

}  // namespace gradops::ops::pointwise
