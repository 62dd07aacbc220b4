#include "ops/core/layout.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty_strided.h>

#include <numeric>

namespace gradops::ops::inline core {
namespace {

template <class Test> bool all_tensors(Arguments operands, Test test) {
  return std::all_of(operands.begin(), operands.end(),
                     [&](const IValue& x) { return !x.isTensor() || test(x.toTensor()); });
}

}  // namespace

c10::DimVector contiguous_order(size_t rank) {
  c10::DimVector order(rank);
  std::iota(order.rbegin(), order.rend(), 0);
  return order;
}

c10::DimVector order_in_memory(c10::IntArrayRef strides) {
  c10::DimVector order = contiguous_order(strides.size());
  std::sort(order.begin(), order.end(),
            [&](int64_t a, int64_t b) { return std::pair(strides[a], b) < std::pair(strides[b], a); });
  return order;
}

// The first tensor whose strides tell two dimensions apart decides.
c10::DimVector elementwise_order(Arguments operands, c10::SymIntArrayRef sizes) {
  c10::DimVector order = contiguous_order(sizes.size());
  // The stride of a dimension of size 1 may be anything, and can move that dimension.
  const bool has_one = std::any_of(sizes.begin(), sizes.end(), [](const c10::SymInt& size) { return equal(size, 1); });
  if (!has_one && all_tensors(operands, [](const Tensor& x) { return x.is_contiguous_or_false(); })) return order;

  const auto stride_of = [&](const Tensor& x, int64_t dim) {
    const int64_t own = dim - (static_cast<int64_t>(sizes.size()) - x.dim());
    return own < 0 || (equal(x.sym_size(own), 1) && !equal(sizes[dim], 1)) ? c10::SymInt(0) : x.sym_stride(own);
  };
  const auto is_slower = [&](int64_t a, int64_t b) -> std::optional<bool> {
    for (const IValue& operand : operands) {
      if (!operand.isTensor()) continue;
      const c10::SymInt stride_a = stride_of(operand.toTensor(), a), stride_b = stride_of(operand.toTensor(), b);
      if (equal(stride_a, 0) || equal(stride_b, 0)) continue;
      if (less(stride_a, stride_b)) return false;
      if (less(stride_b, stride_a) || less(sizes[b], sizes[a])) return true;
    }
    return std::nullopt;
  };
  for (size_t next = 1; next < order.size(); ++next) {
    for (size_t moving = next, earlier = next; earlier-- > 0;) {
      const std::optional<bool> slower = is_slower(order[earlier], order[moving]);
      if (slower == false) break;
      if (slower == true) std::swap(order[earlier], order[std::exchange(moving, earlier)]);
    }
  }
  return order;
}

const Tensor* common_contiguous_tensor(Arguments operands) {
  const Tensor* first = nullptr;
  for (const IValue& operand : operands) {
    if (!operand.isTensor()) continue;
    const Tensor& x = operand.toTensor();
    if (x.unsafeGetTensorImpl()->has_symbolic_sizes_strides() || (first && x.sizes() != first->sizes())) return nullptr;
    const c10::IntArrayRef sizes = x.sizes(), strides = x.strides();
    int64_t step = 1;
    for (size_t dim = sizes.size(); dim-- > 0; step *= std::max<int64_t>(sizes[dim], 1)) {
      if (strides[dim] != step) return nullptr;
    }
    if (!first) first = &x;
  }
  return first;
}

Layout Layout::dense(c10::SymDimVector sizes, c10::IntArrayRef order) {
  Layout layout{std::move(sizes), c10::SymDimVector(order.size())};
  c10::SymInt step = 1;
  for (const int64_t dim : order) {
    layout.strides[dim] = step;
    step = step * layout.sizes[dim].max(1);
  }
  return layout;
}

// torch has three short cuts for operands of one shape. They differ from its general rule in dimensions of size 1,
// whose strides decide the memory format of a later convolution.
GRADOPS_RARE Layout Layout::elementwise(c10::SymDimVector sizes, Arguments operands) {
  const auto has_the_shape = [&](const Tensor& x) {
    return !x.unsafeGetTensorImpl()->has_symbolic_sizes_strides() && x.sym_sizes() == c10::SymIntArrayRef(sizes);
  };
  if (all_tensors(operands, has_the_shape)) {
    if (all_tensors(operands, [](const Tensor& x) { return x.is_contiguous(); })) {
      return dense(sizes, contiguous_order(sizes.size()));
    }
    if (all_tensors(operands, [](const Tensor& x) { return x.is_contiguous(at::MemoryFormat::ChannelsLast); })) {
      return dense(sizes, {1, 3, 2, 0});
    }
    const Tensor& first = operands[!operands[0].isTensor()].toTensor();
    if (first.is_non_overlapping_and_dense() &&
        all_tensors(operands, [&](const Tensor& x) { return x.strides() == first.strides(); })) {
      return {sizes, c10::SymDimVector(first.sym_strides())};
    }
  }
  return dense(sizes, elementwise_order(operands, sizes));
}

Tensor Layout::allocate(at::ScalarType type, c10::Device device) const {
  if (device.is_meta()) return at::detail::empty_strided_symint_meta(sizes, strides, type);
  const auto plain_sizes = C10_AS_INTARRAYREF_SLOW(sizes), plain_strides = C10_AS_INTARRAYREF_SLOW(strides);
  if (device.is_cpu()) return at::detail::empty_strided_cpu(plain_sizes, plain_strides, type);
  return at::empty_strided(plain_sizes, plain_strides, at::TensorOptions(device).dtype(type));
}

Tensor on_device(const Tensor& x, c10::Device device) {
  return x.device() == device ? x : x.new_ones({}, x.options().device(device)).mul(x);
}

}  // namespace gradops::ops::inline core
