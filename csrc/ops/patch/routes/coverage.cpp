#include "ops/patch/routes/coverage.h"

#include "backends/cuda/run.h"
#include "ops/autograd/modes.h"
#include "ops/core/layout.h"
#include "ops/patch/routes/settings.h"

namespace gradops::ops::patch {
namespace {

_object* python_object_of(const Tensor& x) { return x.unsafeGetTensorImpl()->pyobj_slot()->load_pyobj(); }

bool is_on_our_device(const Tensor& x) {
  if (x.is_cuda() && !backends::cuda::kBuilt) {
    TORCH_WARN_ONCE(
        "gradops.patch: gradops was built without CUDA, so the ops on CUDA tensors stay with torch. With nvcc on the "
        "PATH, run `GRADOPS_CUDA=1 pip install --force-reinstall --no-deps .` in its source folder");
  }
  return x.is_cpu() || x.is_meta() || (x.is_cuda() && backends::cuda::kBuilt);
}

bool is_float(at::ScalarType type) {
  return type == at::kFloat || type == at::kDouble || type == at::kBFloat16 || type == at::kHalf;
}

bool is_covered(const Tensor& x, at::ScalarType type) {
  // A number that Python has seen is a stand-in, for a symbolic one or for a size in a trace.
  if (x.unsafeGetTensorImpl()->is_wrapped_number() && python_object_of(x)) return false;
  return (is_float(type) || (at::isIntegralType(type, /*includeBool=*/true) && !c10::isBarebonesUnsignedType(type))) &&
         is_dense(x) && !x._is_zerotensor() && is_on_our_device(x);
}

}  // namespace

Coverage coverage_of(Arguments arguments, bool may_be_sharded, bool may_be_complex) {
  using enum c10::DispatchKey;
  constexpr c10::DispatchKeySet kMayBeSubclass{Python, FuncTorchGradWrapper};
  std::optional<c10::Device> device;
  bool has_float = false, has_subclass = false, is_special = false;
  for (const IValue& argument : arguments) {
    if (argument.isComplexDouble()) return Coverage::kNone;
    if (!argument.isTensor()) continue;
    const Tensor& x = argument.toTensor();
    if (!x.defined()) return Coverage::kNone;
    at::ScalarType type = x.scalar_type();
    if (may_be_complex && (type == at::kComplexFloat || type == at::kComplexDouble)) {
      type = c10::toRealValueType(type);
      may_be_sharded = false;  // torch knows best how to shard their parts
    }
    if (!is_covered(x, type)) return Coverage::kNone;
    if (!x.is_cpu() || x.dim() > 0) {  // torch lets some ops mix the meta device with others
      if (device.value_or(x.device()) != x.device()) return Coverage::kNone;
      device = x.device();
    }
    has_float |= is_float(type) && !is_wrapped_number(argument);
    has_subclass |= x.key_set().has_any(kMayBeSubclass);
    is_special |= !is_plain(x);
  }
  if (!has_float) return Coverage::kNone;
  if (has_subclass) {
    std::vector<_object*> objects;
    for (const IValue& x : arguments) {
      if (x.isTensor() && python_object_of(x.toTensor())) objects.push_back(python_object_of(x.toTensor()));
    }
    return interpreter.accepts(objects, may_be_sharded) ? Coverage::kSpecial : Coverage::kNone;
  }
  return is_special ? Coverage::kSpecial : Coverage::kOrdinary;
}

}  // namespace gradops::ops::patch
