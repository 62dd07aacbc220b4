// Shapes and strides. Real and fake tensors share this code, so they cannot disagree.
#pragma once

#include "ops/core/op.h"

namespace gradops::ops::inline core {

// Sizes that depend on data cannot be compared while tracing. They count as not equal, and not less.
inline bool equal(const c10::SymInt& a, const c10::SymInt& b) { return TORCH_GUARD_OR_FALSE(a.sym_eq(b)); }
inline bool less(const c10::SymInt& a, const c10::SymInt& b) { return TORCH_GUARD_OR_FALSE(a.sym_lt(b)); }

inline bool is_dense(const Tensor& x) { return x.defined() && x.layout() == at::kStrided && !x.is_nested(); }

// An order lists dimensions, from the one that varies fastest.
c10::DimVector contiguous_order(size_t rank);
c10::DimVector order_in_memory(c10::IntArrayRef strides);
// That of torch's elementwise result, if the tensors among these operands broadcast to these sizes.
c10::DimVector elementwise_order(Arguments operands, c10::SymIntArrayRef sizes);

// The first of the tensors among these operands, if all have its sizes and its strides, those of a new contiguous
// tensor.
const Tensor* common_contiguous_tensor(Arguments operands);

struct Layout {
  static Layout dense(c10::SymDimVector sizes, c10::IntArrayRef order);
  // With the strides of torch's elementwise result.
  static Layout elementwise(c10::SymDimVector sizes, Arguments operands);

  Tensor allocate(at::ScalarType type, c10::Device device) const;

  c10::SymDimVector sizes, strides;
};

// A tensor's stride along its own dimension `dim`, and 0 if it broadcasts there or lacks that dimension.
inline int64_t broadcast_stride(const Tensor& tensor, int64_t dim) {
  return dim < 0 || tensor.sizes()[dim] == 1 ? 0 : tensor.strides()[dim];
}

// Neighbouring dimensions that each of some tensors walks with one stride.
template <size_t kTensors> struct Stretch {
  int64_t size = 1;
  std::array<int64_t, kTensors> strides{};
};

// Merges the dimensions of `order` as far as the strides allow. stride_of(k, dim) is that of the k-th tensor.
template <size_t kTensors, class StrideOf>
c10::SmallVector<Stretch<kTensors>, 4> merge(c10::IntArrayRef order, c10::IntArrayRef sizes, StrideOf stride_of) {
  c10::SmallVector<Stretch<kTensors>, 4> merged;
  for (const int64_t dim : order) {
    if (sizes[dim] == 1) continue;
    Stretch<kTensors> next{sizes[dim]};
    bool continues = !merged.empty();
    for (size_t k = 0; k < kTensors; ++k) {
      next.strides[k] = stride_of(k, dim);
      continues = continues && next.strides[k] == merged.back().strides[k] * merged.back().size;
    }
    if (continues) {
      merged.back().size *= next.size;
    } else {
      merged.push_back(next);
    }
  }
  return merged;
}

// x, which is on that device or is a 0-d CPU tensor. A copy from the host would wait for the device, but a kernel takes
// such an operand as an argument.
Tensor on_device(const Tensor& x, c10::Device device);

}  // namespace gradops::ops::inline core
