// The kernel for CPU, CUDA and Meta: checks the arguments, makes the outputs, and hands a plan to the back end.
#include "cpu/run.h"
#include "cuda/run.h"
#include "ops/checks.h"
#include "ops/geometry.h"
#include "ops/parameters.h"
#include "ops/types.h"

namespace gradops::ops {
namespace {

// Only on the CPU: a GPU would have to synchronise, and gives 0 instead.
void check_divisor(const Op& op, const IValue& y) {
  const bool has_zero = y.isTensor() ? !y.toTensor().all().item().toBool() : y.toScalar().equal(0);
  TORCH_CHECK(!has_zero, op.title(), ": ZeroDivisionError: ", op.input_name(1), " has an integer zero");
}

// A call whose arguments have passed their checks.
struct Call {
  const Op& op;
  Arguments arguments;
  c10::Device device;
  at::ScalarType type;
  std::array<double, rules::kMostParameters> parameters;
  Geometry geometry;

  static Call check(const Op& op, Arguments arguments) {
    const Arguments inputs = arguments.slice(0, op.input_count());
    const auto title = [&] { return op.title(); };
    const auto name_of = [&](int input) { return op.input_name(input); };
    return {op,
            arguments,
            common_device({title, name_of}, inputs),
            output_type(op, arguments),
            read_parameters(op, arguments),
            Geometry(inputs, op.first_operand(), broadcast_shape({title, name_of}, inputs))};
  }

  void run(const Tensor* outputs, bool overwrites) const {
    if (device.is_meta() || outputs[0].numel() == 0) return;
    if (op.rule.needs_nonzero_integer_y && !at::isFloatingType(type) && device.is_cpu())
      check_divisor(op, arguments[1]);
    const Rule* shortcut = op.form == kNumberY ? op.rule.shortcut_for(arguments[op.input_count() - 1]) : nullptr;
    Plan plan;
    describe_inputs(plan, geometry, arguments.slice(0, op.input_count() - (shortcut != nullptr)), device);
    plan.output_count = op.output_count();
    plan.output_type = *plan_type(type);
    plan.scatters = overwrites && !plan.inputs[0].dense;
    for (int k = 0; k < op.output_count(); ++k) plan.outputs[k] = static_cast<char*>(outputs[k].mutable_data_ptr());
    std::copy(parameters.begin(), parameters.end(), plan.parameters);
    const char* value_of = op.pass == rules::kForward ? op.rule.info.output_of : nullptr;
    const Rule& rule = shortcut ? *shortcut : value_of ? find_rule(value_of) : op.rule;
    const KernelId id{rule.family, rule.index, op.pass};
    if (device.is_cpu()) {
      cpu::run(plan, id);
    } else if constexpr (cuda::kBuilt) {
      cuda::run(plan, id, device.index());
    }
  }
};

}  // namespace

void compute(const Op& op, Stack& stack) {
  if (run_if_complex(op, stack)) return;
  const Call call = Call::check(op, op.arguments_on(stack));
  const c10::SymDimVector strides = dense_strides(call.geometry.sizes, call.geometry.order);
  Tensor outputs[rules::kMostOutputs];
  for (int k = 0; k < op.output_count(); ++k) {
    outputs[k] = make_output(call.geometry.sizes, strides, call.type, call.device);
  }
  call.run(outputs, /*overwrites=*/false);
  torch::jit::drop(stack, op.argument_count());
  for (int k = 0; k < op.output_count(); ++k) stack.emplace_back(std::move(outputs[k]));
}

void overwrite(const Op& op, Arguments arguments) {
  const Call call = Call::check(op, arguments);
  const Tensor& x = arguments[0].toTensor();
  if (!x.is_meta()) x.mutable_data_ptr();  // a copy-on-write tensor gets its own memory before any is read
  call.run(&x, /*overwrites=*/true);
}

}  // namespace gradops::ops
