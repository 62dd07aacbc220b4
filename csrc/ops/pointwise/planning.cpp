#include "ops/pointwise/planning.h"

#include <span>

#include "ops/core/types.h"

namespace gradops::ops::pointwise {
namespace {

using kernels::pointwise::Input;
constexpr int kMostPlanInputs = kernels::pointwise::Program::kMostInputs;

void describe_number(Input& input, const c10::Scalar& number) {
  input.data = nullptr;
  input.real = number.toDouble();
  input.integer = number.isIntegral(true) && number.type() != at::kUInt64 ? number.toLong() : 0;
  input.type = kernels::Type::kFloat64;
}

// The last of `tensors` is a summed output, or null. It keeps summed dimensions from merging with the others.
GRADOPS_RARE void describe_dimensions(PointwisePlan& plan, const Tensor* const* tensors, c10::IntArrayRef sizes,
                                      c10::IntArrayRef strides) {
  auto merged = merge<kMostPlanInputs + 1>(order_in_memory(strides), sizes, [&](size_t k, int64_t dim) {
    return tensors[k] ? broadcast_stride(*tensors[k], dim - (std::ssize(sizes) - tensors[k]->dim())) : 0;
  });
  if (merged.empty()) merged.emplace_back();
  TORCH_INTERNAL_ASSERT(merged.size() <= kernels::pointwise::kMostDims);
  plan.count = 1;
  plan.dims = 0;
  for (const auto& [size, steps] : merged) {
    for (int k = 0; k < plan.input_count; ++k) {
      Input& input = plan.inputs[k];
      input.strides[plan.dims] = steps[k] * size_of(input.type);
      input.dense &= steps[k] == plan.count || size == 1;
      input.constant &= steps[k] == 0;
    }
    plan.summed_dims |= uint64_t{plan.summed_outputs && steps[kMostPlanInputs] == 0} << plan.dims;
    plan.sizes[plan.dims++] = size;
    plan.count *= size;
  }
}

}  // namespace

GRADOPS_HOT void describe_tensors(PointwisePlan& plan, Arguments inputs, const Tensors& outputs, c10::IntArrayRef sizes,
                                  c10::IntArrayRef strides, int summed_outputs) {
  const Tensor& output = outputs[0];
  plan.program = nullptr;
  plan.summed_outputs = summed_outputs;
  plan.summed_dims = 0;
  plan.scatters = !output.is_non_overlapping_and_dense();
  plan.output_type = *kernel_type(output.scalar_type());
  plan.precision = kernels::precision_of(plan.output_type);
  plan.output_count = static_cast<int>(outputs.size());
  // First, so that a copy-on-write tensor that is overwritten has its own memory before any is read.
  for (int k = 0; k < plan.output_count; ++k) plan.outputs[k] = static_cast<char*>(outputs[k].mutable_data_ptr());

  const Tensor* tensors[kMostPlanInputs + 1] = {};
  if (summed_outputs) tensors[kMostPlanInputs] = &outputs[std::countr_zero<unsigned>(summed_outputs)];
  bool is_flat = output.is_contiguous() && !summed_outputs;
  plan.input_count = static_cast<int>(inputs.size());
  for (int k = 0; k < plan.input_count; ++k) {
    Input& input = plan.inputs[k];
    if (!inputs[k].isTensor()) {
      describe_number(input, inputs[k].toScalar());
    } else if (const Tensor& tensor = inputs[k].toTensor(); tensor.device() != output.device()) {
      describe_number(input, tensor.item());  // a CPU scalar, in a call on a GPU
    } else {
      tensors[k] = &tensor;
      input.data = static_cast<const char*>(tensor.const_data_ptr());
      input.type = *kernel_type(tensor.scalar_type());
      input.real = input.integer = 0;
      is_flat &= tensor.is_contiguous() && (tensor.numel() == output.numel() || tensor.numel() == 1);
    }
    input.dense = tensors[k] != nullptr;
    input.constant = true;
  }
  if (!is_flat) return describe_dimensions(plan, tensors, sizes, strides);
  plan.dims = 1;  // the usual case, and the cheapest
  plan.count = plan.sizes[0] = output.numel();
  for (int k = 0; k < plan.input_count; ++k) {
    Input& input = plan.inputs[k];
    input.dense = tensors[k] && tensors[k]->numel() > 1;
    input.constant = !input.dense;
    input.strides[0] = input.dense ? size_of(input.type) : 0;
  }
}

}  // namespace gradops::ops::pointwise
