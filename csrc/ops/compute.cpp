// The kernel for CPU, CUDA and Meta: checks the arguments, makes the outputs, and hands a plan to the back end.
#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty_strided.h>

#include "cpu/run.h"
#include "cuda/run.h"
#include "ops/geometry.h"
#include "ops/parameters.h"
#include "ops/types.h"

namespace gradops::ops {
namespace {

// As in torch, a 0-d CPU tensor may join tensors of any device.
c10::Device common_device(const Op& op, Arguments arguments) {
  std::optional<c10::Device> common;
  for (int k = 0; k < op.input_count(); ++k) {
    if (!arguments[k].isTensor()) continue;
    const Tensor& tensor = arguments[k].toTensor();
    TORCH_CHECK_TYPE(tensor.defined(), op.title(), ": ", op.input_name(k), " must be a tensor, but got None");
    TORCH_CHECK_NOT_IMPLEMENTED(tensor.layout() == at::kStrided && !tensor.is_nested(), op.title(), ": ",
                                op.input_name(k), " has the layout ", tensor.layout(),
                                ", but only dense tensors are supported");
    if (tensor.is_cpu() && tensor.dim() == 0) continue;
    TORCH_CHECK(!common || *common == tensor.device(), op.title(), ": ", op.input_name(k), " is on the device ",
                tensor.device(), ", but another argument is on ", *common);
    common = tensor.device();
  }
  const c10::Device device = common.value_or(at::kCPU);
  TORCH_CHECK_NOT_IMPLEMENTED(device.is_cpu() || device.is_cuda() || device.is_meta(), op.title(), ": the device ",
                              device, " is not supported; gradops runs on cpu, cuda and meta");
  TORCH_CHECK_NOT_IMPLEMENTED(cuda::kBuilt || !device.is_cuda(), op.title(),
                              ": got a CUDA tensor, but gradops was built without CUDA. With nvcc on the PATH, run "
                              "`GRADOPS_CUDA=1 pip install --force-reinstall --no-deps .` in its source folder");
  return device;
}

Tensor make_output(const Geometry& geometry, at::ScalarType type, c10::Device device) {
  if (device.is_meta()) return at::detail::empty_strided_symint_meta(geometry.sizes, geometry.strides, type);
  const auto sizes = C10_AS_INTARRAYREF_SLOW(geometry.sizes), strides = C10_AS_INTARRAYREF_SLOW(geometry.strides);
  if (device.is_cpu()) return at::detail::empty_strided_cpu(sizes, strides, type);
  return at::empty_strided(sizes, strides, at::TensorOptions(device).dtype(type));
}

// Only on the CPU: a GPU would have to synchronise, and gives 0 instead.
void check_divisor(const Op& op, const IValue& y) {
  const bool has_zero = y.isTensor() ? !y.toTensor().all().item().toBool() : y.toScalar().equal(0);
  TORCH_CHECK(!has_zero, op.title(), ": ZeroDivisionError: ", op.input_name(1), " has an integer zero");
}

}  // namespace

void compute(const Op& op, c10::DispatchKeySet, Stack& stack) {
  if (run_if_complex(op, stack)) return;
  const Arguments arguments = op.arguments_on(stack);
  const c10::Device device = common_device(op, arguments);
  const at::ScalarType type = output_type(op, arguments);
  const auto parameters = read_parameters(op, arguments);
  const Geometry geometry(op, arguments);
  Tensor outputs[rules::kMostOutputs];
  for (int k = 0; k < op.output_count(); ++k) outputs[k] = make_output(geometry, type, device);

  if (!device.is_meta() && outputs[0].numel() > 0) {
    if (op.rule.needs_nonzero_integer_y && !at::isFloatingType(type) && device.is_cpu())
      check_divisor(op, arguments[1]);
    const Rule* shortcut = op.form == kNumberY ? op.rule.shortcut_for(arguments[op.input_count() - 1]) : nullptr;
    Plan plan;
    describe_inputs(plan, geometry, arguments.slice(0, op.input_count() - (shortcut != nullptr)), device);
    plan.output_count = op.output_count();
    plan.output_type = *plan_type(type);
    for (int k = 0; k < op.output_count(); ++k) plan.outputs[k] = static_cast<char*>(outputs[k].mutable_data_ptr());
    std::copy(parameters.begin(), parameters.end(), plan.parameters);
    const Rule& rule = shortcut ? *shortcut : op.rule;
    const KernelId id{rule.family, rule.index, op.pass};
    if (device.is_cpu()) {
      cpu::run(plan, id);
    } else if constexpr (cuda::kBuilt) {
      cuda::run(plan, id, device.index());
    }
  }
  torch::jit::drop(stack, op.argument_count());
  for (int k = 0; k < op.output_count(); ++k) stack.emplace_back(std::move(outputs[k]));
}

}  // namespace gradops::ops
