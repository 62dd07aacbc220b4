#include "ops/pointwise/planning.h"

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

// One more stride, which is 0 along the summed dimensions, keeps those from merging with the others.
template <size_t kInputs>
GRADOPS_RARE void describe_dimensions(PointwisePlan& plan, const Tensor* const* tensors, c10::IntArrayRef sizes,
                                      c10::IntArrayRef strides, uint64_t summed_dims) {
  const int64_t rank = sizes.size();
  int64_t kept = 1;
  auto merged = merge<kInputs + 1>(order_in_memory(strides), sizes, [&](size_t k, int64_t dim) -> int64_t {
    if (k < kInputs) return tensors[k] ? broadcast_stride(*tensors[k], dim - (rank - tensors[k]->dim())) : 0;
    return rank - dim <= 64 && summed_dims >> (rank - 1 - dim) & 1 ? 0 : std::exchange(kept, kept * sizes[dim]);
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
    plan.summed_dims |= uint64_t{plan.summed_outputs && steps[kInputs] == 0} << plan.dims;
    plan.sizes[plan.dims++] = size;
    plan.count *= size;
  }
}

}  // namespace

GRADOPS_HOT void describe_tensors(PointwisePlan& plan, Arguments inputs, const Tensors& outputs, c10::IntArrayRef sizes,
                                  c10::IntArrayRef strides, int summed_outputs, uint64_t summed_dims) {
  const Tensor& output = outputs[0];
  plan.program = nullptr;
  plan.summed_outputs = summed_outputs;
  plan.summed_dims = 0;
  plan.scatters = !output.is_non_overlapping_and_dense();
  plan.output_count = static_cast<int>(outputs.size());
  for (int k = 0; k < plan.output_count; ++k) {
    // First, so that a copy-on-write tensor that is overwritten has its own memory before any is read.
    plan.outputs[k] = static_cast<char*>(outputs[k].mutable_data_ptr());
    plan.output_types[k] = *kernel_type(outputs[k].scalar_type());
  }
  plan.precision = kernels::precision_of(plan.output_types[0]);

  const Tensor* tensors[kMostPlanInputs] = {};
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
  if (!is_flat) {
    return plan.input_count <= rules::kMostInputs
               ? describe_dimensions<rules::kMostInputs>(plan, tensors, sizes, strides, summed_dims)
               : describe_dimensions<kMostPlanInputs>(plan, tensors, sizes, strides, summed_dims);
  }
  plan.dims = 1;  // the usual case, and the cheapest
  plan.count = plan.sizes[0] = output.numel();
  for (int k = 0; k < plan.input_count; ++k) {
    Input& input = plan.inputs[k];
    input.dense = tensors[k] && tensors[k]->numel() > 1;
    input.constant = !input.dense;
    input.strides[0] = input.dense ? size_of(input.type) : 0;
  }
}

bool suits_half_kernel(const PointwisePlan& plan, const graph::Rule& rule, Arguments inputs) {
  const kernels::Type type = plan.output_types[0];
  const auto suits = [&](const IValue& x) {
    return !x.isTensor() || kernel_type(x.toTensor().scalar_type()) == type || x.toTensor().dim() == 0;
  };
  return kernels::is_half(type) && rule.info.has_half_kernels &&
         !(rule.info.cancels && type == kernels::Type::kFloat16) && !plan.summed_outputs &&
         std::count(plan.output_types, plan.output_types + plan.output_count, type) == plan.output_count &&
         std::ranges::all_of(inputs, suits);
}

}  // namespace gradops::ops::pointwise
