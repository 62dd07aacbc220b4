#include "ops/geometry.h"

#include <numeric>

#include "element.h"
#include "ops/checks.h"
#include "ops/types.h"

namespace gradops::ops {
namespace {

void describe_number(Input& input, const c10::Scalar& number) {
  input.data = nullptr;
  input.real = number.toDouble();
  input.integer = number.isIntegral(true) && number.type() != at::kUInt64 ? number.toLong() : 0;
  input.type = Type::kFloat64;
}

}  // namespace

c10::SymInt Geometry::stride_of(const Tensor& tensor, int64_t dim) const {
  const int64_t own = dim - (static_cast<int64_t>(sizes.size()) - tensor.dim());
  const bool broadcasts = own < 0 || (equal(tensor.sym_size(own), 1) && !equal(sizes[dim], 1));
  return broadcasts ? 0 : tensor.sym_stride(own);
}

// The dimensions are ordered as torch orders them: by the strides of the first tensor that tells two apart. The
// operands come before the incoming gradient, so that a gradient is laid out like its operand.
Geometry::Geometry(Arguments inputs, int first_operand, c10::SymDimVector shape)
    : sizes(std::move(shape)), order(sizes.size()) {
  c10::SmallVector<const Tensor*, rules::kMostInputs> tensors;
  bool contiguous = true;
  for (size_t k = 0; k < inputs.size(); ++k) {
    const IValue& input = inputs[(k + first_operand) % inputs.size()];
    if (!input.isTensor()) continue;
    tensors.push_back(&input.toTensor());
    contiguous = contiguous && input.toTensor().is_contiguous_or_false();
  }
  const auto is_slower = [&](int64_t a, int64_t b) -> std::optional<bool> {
    for (const Tensor* tensor : tensors) {
      const c10::SymInt stride_a = stride_of(*tensor, a), stride_b = stride_of(*tensor, b);
      if (equal(stride_a, 0) || equal(stride_b, 0)) continue;
      if (less(stride_a, stride_b)) return false;
      if (less(stride_b, stride_a) || less(sizes[b], sizes[a])) return true;
    }
    return std::nullopt;
  };
  std::iota(order.rbegin(), order.rend(), 0);
  for (size_t next = 1; next < order.size() && !contiguous; ++next) {
    for (size_t moving = next, earlier = next; earlier-- > 0;) {
      const std::optional<bool> slower = is_slower(order[earlier], order[moving]);
      if (slower == false) break;
      if (slower == true) std::swap(order[earlier], order[std::exchange(moving, earlier)]);
    }
  }
}

c10::SymDimVector dense_strides(c10::SymIntArrayRef sizes, c10::IntArrayRef order) {
  c10::SymDimVector strides(sizes.size());
  c10::SymInt step = 1;
  for (const int64_t dim : order) {
    strides[dim] = step;
    step = step * sizes[dim].max(1);
  }
  return strides;
}

void describe_inputs(Plan& plan, const Geometry& geometry, Arguments inputs, c10::Device device) {
  plan.input_count = static_cast<int>(inputs.size());
  const Tensor* tensors[rules::kMostInputs] = {};
  for (int k = 0; k < plan.input_count; ++k) {
    Input& input = plan.inputs[k];
    if (!inputs[k].isTensor()) {
      describe_number(input, inputs[k].toScalar());
    } else if (const Tensor& tensor = inputs[k].toTensor(); tensor.device() != device) {
      describe_number(input, tensor.item());
    } else {
      tensors[k] = &tensor;
      input.data = static_cast<const char*>(tensor.const_data_ptr());
      input.type = *plan_type(tensor.scalar_type());
      input.real = input.integer = 0;
    }
    input.dense = tensors[k] != nullptr;
    input.constant = true;
    input.strides[0] = 0;
  }
  plan.count = plan.sizes[0] = 1;
  plan.dims = 0;
  for (const int64_t dim : geometry.order) {
    const int64_t size = geometry.sizes[dim].expect_int();
    if (size == 1) continue;
    TORCH_INTERNAL_ASSERT(plan.dims < kMostDims);
    bool continues = plan.dims > 0;  // the previous dimension, in every input
    for (int k = 0; k < plan.input_count; ++k) {
      Input& input = plan.inputs[k];
      const int64_t stride = tensors[k] ? geometry.stride_of(*tensors[k], dim).expect_int() : 0;
      input.strides[plan.dims] = stride * size_of(input.type);
      input.dense &= stride == plan.count;
      input.constant &= stride == 0;
      continues = continues && input.strides[plan.dims] == input.strides[plan.dims - 1] * plan.sizes[plan.dims - 1];
    }
    if (continues) {
      plan.sizes[plan.dims - 1] *= size;
    } else {
      plan.sizes[plan.dims++] = size;
    }
    plan.count *= size;
  }
  plan.dims = std::max(plan.dims, 1);
}

}  // namespace gradops::ops
