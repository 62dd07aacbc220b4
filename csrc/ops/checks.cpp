#include "ops/checks.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty_strided.h>

#include "cuda/run.h"

namespace gradops::ops {

c10::Device common_device(Names names, Arguments inputs) {
  std::optional<c10::Device> common;
  for (int k = 0; k < static_cast<int>(inputs.size()); ++k) {
    if (!inputs[k].isTensor()) continue;
    const Tensor& tensor = inputs[k].toTensor();
    TORCH_CHECK_TYPE(tensor.defined(), names.title(), ": ", names.name_of(k), " must be a tensor, but got None");
    TORCH_CHECK_NOT_IMPLEMENTED(tensor.layout() == at::kStrided && !tensor.is_nested(), names.title(), ": ",
                                names.name_of(k), " has the layout ", tensor.layout(),
                                ", but only dense tensors are supported");
    if (tensor.is_cpu() && tensor.dim() == 0) continue;
    TORCH_CHECK(!common || *common == tensor.device(), names.title(), ": ", names.name_of(k), " is on the device ",
                tensor.device(), ", but another argument is on ", *common);
    common = tensor.device();
  }
  const c10::Device device = common.value_or(at::kCPU);
  TORCH_CHECK_NOT_IMPLEMENTED(device.is_cpu() || device.is_cuda() || device.is_meta(), names.title(), ": the device ",
                              device, " is not supported; gradops runs on cpu, cuda and meta");
  TORCH_CHECK_NOT_IMPLEMENTED(cuda::kBuilt || !device.is_cuda(), names.title(),
                              ": got a CUDA tensor, but gradops was built without CUDA. With nvcc on the PATH, run "
                              "`GRADOPS_CUDA=1 pip install --force-reinstall --no-deps .` in its source folder");
  return device;
}

c10::SymDimVector broadcast_shape(Names names, Arguments inputs, int own_dims) {
  c10::SymDimVector sizes;
  for (int k = 0; k < static_cast<int>(inputs.size()); ++k) {
    if (!inputs[k].isTensor()) continue;
    const c10::SymIntArrayRef whole = inputs[k].toTensor().sym_sizes(), shape = whole.slice(0, whole.size() - own_dims);
    if (shape.size() > sizes.size()) sizes.insert(sizes.begin(), shape.size() - sizes.size(), c10::SymInt(1));
    for (size_t d = 0; d < shape.size(); ++d) {
      c10::SymInt& size = sizes[sizes.size() - shape.size() + d];
      if (equal(size, 1)) {
        size = shape[d];
      } else if (!equal(shape[d], 1)) {
        TORCH_SYM_CHECK(size.sym_eq(shape[d]), names.title(), ": ", names.name_of(k), " has the shape ", whole,
                        ", which does not broadcast with the size ", size, " of another argument in dimension ",
                        static_cast<int64_t>(d - whole.size()));
      }
    }
  }
  return sizes;
}

Tensor make_output(c10::SymIntArrayRef sizes, c10::SymIntArrayRef strides, at::ScalarType type, c10::Device device) {
  if (device.is_meta()) return at::detail::empty_strided_symint_meta(sizes, strides, type);
  const auto plain_sizes = C10_AS_INTARRAYREF_SLOW(sizes), plain_strides = C10_AS_INTARRAYREF_SLOW(strides);
  if (device.is_cpu()) return at::detail::empty_strided_cpu(plain_sizes, plain_strides, type);
  return at::empty_strided(plain_sizes, plain_strides, at::TensorOptions(device).dtype(type));
}

}  // namespace gradops::ops
