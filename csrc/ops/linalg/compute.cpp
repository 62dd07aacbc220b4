// The matrix primitives' kernel for CPU, CUDA and Meta.
#include "cpu/run.h"
#include "cuda/run.h"
#include "ops/checks.h"
#include "ops/geometry.h"
#include "ops/linalg/routine.h"

namespace gradops::ops::matrices {
namespace {

Tensor make_contiguous(c10::SymIntArrayRef sizes, at::ScalarType type, c10::Device device) {
  c10::DimVector order{static_cast<int64_t>(sizes.size()) - 1};
  while (order.back() > 0) order.push_back(order.back() - 1);
  return make_output(sizes, dense_strides(sizes, order), type, device);
}

c10::SymInt size_named(char letter, const Tensors& inputs) {
  if (letter == 'n') return inputs[0].sym_size(-2);
  return letter == 'k' ? inputs.back().sym_size(-1) : letter - '0';
}

// The public ops check their arguments with better words. This guards the kernels' memory.
void check_operands(const Routine& routine, const Tensors& inputs) {
  for (const Tensor& input : inputs) {
    const at::ScalarType type = input.scalar_type();
    TORCH_CHECK_TYPE(input.dim() >= 2 && type == inputs[0].scalar_type() && (type == at::kFloat || type == at::kDouble),
                     "gradops.", routine.name, ": takes matrices that are all float32 or all float64");
  }
  for (size_t k = 0; k < inputs.size(); ++k) {
    for (int d = 0; d < 2; ++d) {
      TORCH_SYM_CHECK(inputs[k].sym_size(d - 2).sym_eq(size_named(routine.inputs[k].shape[d], inputs)), "gradops.",
                      routine.name, ": ", routine.inputs[k].name, " has the wrong shape ", inputs[k].sym_sizes());
    }
  }
  const bool is_backward =
      routine.algorithm == Algorithm::kInvertBackward || routine.algorithm == Algorithm::kCholeskyBackward;
  TORCH_CHECK(!is_backward || is_small(inputs[0]), "gradops.", routine.name, ": too large");
}

// The one stride that walks a tensor through a batch of this shape, if there is one.
std::optional<int64_t> batch_stride(const Tensor& tensor, c10::IntArrayRef batch) {
  std::optional<int64_t> first;
  int64_t count = 1;
  for (int64_t d = static_cast<int64_t>(batch.size()) - 1, own = tensor.dim() - 3; d >= 0; count *= batch[d--], --own) {
    if (batch[d] == 1) continue;
    const int64_t stride = own < 0 || tensor.size(own) == 1 ? 0 : tensor.stride(own);
    if (!first) first = stride;
    if (stride != *first * count) return std::nullopt;
  }
  return first.value_or(0);
}

void run(const Routine& routine, Tensors operands, c10::IntArrayRef batch, c10::Device device) {
  linalg::Plan plan{routine.algorithm, operands[0].scalar_type() == at::kDouble, c10::multiply_integers(batch)};
  if (plan.count == 0) return;
  for (size_t k = 0; k < operands.size(); ++k) {
    Tensor& tensor = operands[k];
    if (!batch_stride(tensor, batch)) {
      c10::DimVector sizes(batch);
      sizes.append({tensor.size(-2), tensor.size(-1)});
      tensor = tensor.expand(sizes).contiguous();
    }
    plan.operands[k] = {const_cast<void*>(tensor.const_data_ptr()),
                        tensor.size(-2),
                        tensor.size(-1),
                        *batch_stride(tensor, batch),
                        tensor.stride(-2),
                        tensor.stride(-1)};
  }
  if (device.is_cpu()) {
    cpu::run(plan);
  } else if constexpr (cuda::kBuilt) {
    cuda::run(plan, device.index());
  }
}

template <class T> int64_t first_nonzero(const Tensor& numbers) {
  const T* data = numbers.const_data_ptr<T>();
  return std::find_if(data, data + numbers.numel(), [](T x) { return x != 0; }) - data;
}

void check_info(const Routine& routine, const std::string& title, const Tensor& info_anywhere) {
  const Tensor info = info_anywhere.is_cpu() ? info_anywhere : info_anywhere.cpu();
  const int64_t found = info.scalar_type() == at::kDouble ? first_nonzero<double>(info) : first_nonzero<float>(info);
  if (found == info.numel()) return;
  c10::DimVector index(info.dim() - 2);
  for (int64_t d = info.dim() - 3, rest = found; d >= 0; rest /= info.size(d--)) index[d] = rest % info.size(d);
  TORCH_CHECK_LINALG(false, title, ": the matrix ",
                     index.empty() ? "" : c10::str("at the batch index ", c10::IntArrayRef(index), " "),
                     routine.failure, " ", info.flatten()[found].item().toLong());
}

}  // namespace

void compute(const Routine& routine, Stack& stack) {
  const Stack arguments = torch::jit::pop(stack, routine.inputs.size() + 1);
  const Arguments given = Arguments(arguments).slice(0, routine.inputs.size());
  const std::string& checked_as = arguments.back().toStringRef();
  const auto title = [&] { return checked_as.empty() ? std::string("gradops.") + routine.name : checked_as; };
  const auto name_of = [&](int input) { return routine.inputs[input].name; };
  const c10::Device device = common_device({title, name_of}, given);
  const Tensors inputs = tensors_of(given, given.size());
  const at::ScalarType type = inputs[0].scalar_type();
  check_operands(routine, inputs);
  const c10::SymDimVector batch = broadcast_shape({title, name_of}, given, 2);
  const auto shape_of = [&](const char* letters) {
    c10::SymDimVector sizes = batch;
    for (int d = 0; d < 2; ++d) sizes.push_back(size_named(letters[d], inputs));
    return sizes;
  };

  Tensors outputs;
  if (!device.is_meta() && routine.large && !is_small(inputs[0])) {
    const FullPrecision guard;
    for (const Tensor& result : routine.large(inputs)) {
      const c10::SymDimVector sizes = shape_of(routine.outputs[outputs.size()]);
      const bool fits =
          result.scalar_type() == type && result.sym_sizes() == c10::SymIntArrayRef(sizes) && result.is_contiguous();
      outputs.push_back(fits ? result : make_contiguous(sizes, type, device).copy_(result));
    }
  } else {
    for (const char* letters : routine.outputs) outputs.push_back(make_contiguous(shape_of(letters), type, device));
    Tensors operands = inputs;
    operands.append(outputs.begin(), outputs.end());
    if (!device.is_meta()) run(routine, std::move(operands), C10_AS_INTARRAYREF_SLOW(batch), device);
  }
  if (routine.failure && !checked_as.empty() && !device.is_meta()) check_info(routine, checked_as, outputs.back());
  for (Tensor& output : outputs) stack.emplace_back(std::move(output));
}

}  // namespace gradops::ops::matrices
