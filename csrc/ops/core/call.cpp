#include "ops/core/call.h"

#include "backends/cuda/run.h"
#include "ops/core/layout.h"
#include "ops/core/types.h"

namespace gradops::ops::inline core {
namespace {

c10::Device common_device(const Op& op, Arguments arguments) {
  std::optional<c10::Device> common;
  for (size_t k = 0; k < op.operands.size(); ++k) {
    if (op.operands[k].is_python_number) continue;
    const char* name = op.operands[k].name;
    const Tensor& tensor = arguments[k].toTensor();
    TORCH_CHECK_TYPE(tensor.defined(), op.title, ": ", name, " must be a tensor, but got None");
    TORCH_CHECK_NOT_IMPLEMENTED(is_dense(tensor), op.title, ": ", name, " has the layout ", tensor.layout(),
                                ", but only dense tensors are supported");
    check_storage(op, name, tensor);
    if (tensor.is_cpu() && tensor.dim() == 0) continue;
    TORCH_CHECK(!common || *common == tensor.device(), op.title, ": ", name, " is on the device ", tensor.device(),
                ", but another argument is on ", *common);
    common = tensor.device();
  }
  const c10::Device device = common.value_or(at::kCPU);
  TORCH_CHECK_NOT_IMPLEMENTED(device.is_cpu() || device.is_cuda() || device.is_meta(), op.title, ": the device ",
                              device, " is not supported; gradops runs on cpu, cuda and meta");
  TORCH_CHECK_NOT_IMPLEMENTED(backends::cuda::kBuilt || !device.is_cuda(), op.title,
                              ": got a CUDA tensor, but gradops was built without CUDA. With nvcc on the PATH, run "
                              "`GRADOPS_CUDA=1 pip install --force-reinstall --no-deps .` in its source folder");
  return device;
}

// The bytes that x needs, and those that its storage has.
std::pair<size_t, size_t> extent_of(const Tensor& x) {
  using enum c10::DispatchKey;
  constexpr c10::DispatchKeySet kWithoutOwnData{Python, Functionalize, ZeroTensor, NestedTensor};
  const c10::TensorImpl& impl = *x.unsafeGetTensorImpl();
  if (!impl.unsafe_storage() || impl.key_set().has_any(kWithoutOwnData) || impl.is_meta() ||
      impl.has_symbolic_sizes_strides() || impl.numel() == 0)
    return {};
  int64_t end = impl.storage_offset() + (impl.is_contiguous() ? impl.numel() : 1);
  for (int64_t d = 0; !impl.is_contiguous() && d < impl.dim(); ++d) end += (impl.sizes()[d] - 1) * impl.strides()[d];
  return {end * impl.itemsize(), impl.unsafe_storage().nbytes()};
}

}  // namespace

bool has_memory(const Tensor& x) {
  const auto [needed, held] = extent_of(x);
  return needed <= held;
}

void check_storage(const Op& op, const char* name, const Tensor& x) {
  const auto [needed, held] = extent_of(x);
  TORCH_CHECK(needed <= held, op.title, ": ", name, " needs ", needed, " bytes, but its storage has ", held,
              ". It was freed or shrunk");
}

Call::Call(const Op& op, Arguments arguments)
    : op(op), arguments(arguments), device(common_device(op, arguments)), type(output_type(op, arguments)) {}

const IValue& Call::option(std::string_view name) const {
  const IValue* found = op.find_option(name, arguments);
  TORCH_CHECK(found, op.title, " has no option named ", name);
  return *found;
}

void Call::require(bool holds, size_t k, const char* what) const {
  TORCH_CHECK(holds, op.title, ": ", op.operands[k].name, " must be ", what, ", but has the shape ",
              operand(k).sym_sizes());
}

GRADOPS_RARE c10::SymDimVector Call::broadcast(c10::function_ref<c10::SymDimVector(size_t)> broadcast_shape) const {
  c10::SymDimVector sizes;
  for (size_t k = 0; k < op.operands.size(); ++k) {
    if (op.operands[k].is_python_number) continue;
    c10::SymDimVector shape = broadcast_shape(k);
    if (sizes.empty()) {
      sizes = std::move(shape);
      continue;
    }
    if (shape.size() > sizes.size()) sizes.insert(sizes.begin(), shape.size() - sizes.size(), c10::SymInt(1));
    for (size_t d = 0; d < shape.size(); ++d) {
      c10::SymInt& size = sizes[sizes.size() - shape.size() + d];
      if (equal(size, 1)) {
        size = shape[d];
      } else if (!equal(shape[d], 1)) {
        TORCH_SYM_CHECK(size.sym_eq(shape[d]), op.title, ": ", op.operands[k].name, " has the shape ",
                        operand(k).sym_sizes(), ", whose size ", shape[d], " does not broadcast with the size ", size,
                        " of another argument");
      }
    }
  }
  return sizes;
}

}  // namespace gradops::ops::inline core
