#include "ops/loops/running.h"

#include <ATen/ops/_assert_async.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>

#include "ops/autograd/modes.h"
#include "ops/core/types.h"

namespace gradops::ops::loops {
namespace running {

using kernels::loops::LoopPlan, kernels::loops::RepeatPlan;

kernels::Precision precision_of(const Loop& loop) {
  return loop.op.step->opmath_type(loop.call) == at::kDouble ? kernels::kDouble : kernels::kSingle;
}

int value_of(const Loop& loop, const Compiled& compiled, size_t index) {
  return index < loop.op.states ? index : compiled.stages.results[index];
}

// With a stride for each dimension of the lanes, from the last.
LoopPlan::Operand describe(const Series& series, int value, size_t rank, bool is_output) {
  LoopPlan::Operand operand{.value = value, .type = kernels::Type::kFloat64, .strides = std::vector<int64_t>(rank + 1)};
  if (!series.entries.isTensor()) return operand.number = series.entries.toScalar().toDouble(), operand;
  const Tensor& x = series.entries.toTensor();
  operand.data = static_cast<char*>(is_output ? x.mutable_data_ptr() : const_cast<void*>(x.const_data_ptr()));
  operand.type = *kernel_type(x.scalar_type());
  for (int64_t d = 0, lane = 0; d < x.dim() && x.numel() > 0; ++d)
    (d == series.dims_after_time ? operand.time_stride : operand.strides[lane++]) =
        broadcast_stride(x, x.dim() - 1 - d) * x.element_size();
  return operand;
}

void run_on_cpu(const Loop& loop) {
  LoopPlan plan{nullptr, precision_of(loop), loop.finds_root, loop.is_reversed, loop.length};
  const size_t rank = loop.lanes.size();
  std::vector<Series> inputs = loop.inputs;
  for (Series& x : inputs) {
    // A bias would keep the dimensions of the lanes apart, and its copy costs less than one of the steps.
    if (x.dims_after_time < 0 && x.entries.isTensor() && x.entries.toTensor().numel() > 1 && loop.length >= 8 &&
        rank > 1)
      x.entries = x.entries.toTensor().expand(loop.lanes).contiguous();
    plan.inputs.push_back(describe(x, plan.inputs.size(), rank, false));
  }
  std::vector<LoopPlan::Operand*> all;
  for (const auto& [outputs, operands] :
       {std::pair{&loop.lasts, &plan.lasts}, {&loop.stacks, &plan.stacks}, {&loop.sums, &plan.sums}}) {
    for (const auto& [series, index] : *outputs) operands->push_back(describe(series, index, rank, true));
  }
  for (auto* operands : {&plan.inputs, &plan.lasts, &plan.stacks, &plan.sums}) {
    for (LoopPlan::Operand& x : *operands) all.push_back(&x);
  }
  for (size_t d = 0; d < rank; ++d) {
    const int64_t size = loop.lanes.rbegin()[d], kept = plan.sizes.size();
    if (size == 1) continue;
    const auto continues = [&](auto* x) { return x->strides[d] == x->strides[kept - 1] * plan.sizes.back(); };
    if (kept > 0 && std::ranges::all_of(all, continues)) {
      plan.sizes.back() *= size;
      continue;
    }
    plan.sizes.push_back(size);
    for (LoopPlan::Operand* x : all) x->strides[kept] = x->strides[d];
  }
  if (plan.sizes.empty()) plan.sizes.push_back(1);
  const Compiled& compiled = loop.op.compiled(/*is_whole=*/backends::cpu::takes_whole_steps(plan));
  plan.programs = &compiled.programs;
  for (LoopPlan::Operand* x : c10::ArrayRef(all).slice(plan.inputs.size()))
    x->value = value_of(loop, compiled, x->value);
  backends::cpu::run(plan);
}

// The stages before and after the steps are graphs over all times, so even one series keeps a GPU busy with them. Each
// value is a tensor whose first dimension is the time.
class OnGpu {
 public:
  explicit OnGpu(const Loop& loop)
      : loop_(loop),
        compiled_(loop.op.compiled(/*is_whole=*/false)),
        options_(at::dtype(loop.op.step->opmath_type(loop.call)).device(loop.call.device)),
        values_(compiled_.stages.value_count) {
    for (size_t k = 0; k < loop.inputs.size(); ++k) values_[k] = by_time(loop.inputs[k]);
  }

  void run() {
    const size_t states = loop_.op.states;
    const int64_t length = loop_.length;
    const IValue low = values_[0];
    Tensors tracks;  // of each state, with one more time than there are steps
    for (size_t k = 0; k < states && !loop_.finds_root; ++k) {
      const Tensor& track = tracks.emplace_back(allocate(length + 1));
      const Tensor first = track.narrow(0, loop_.is_reversed ? length : 0, 1);
      values_[k].isTensor() ? first.copy_(on_device(values_[k].toTensor(), first.device()))
                            : first.fill_(values_[k].toScalar());
      values_[k] = track.narrow(0, loop_.is_reversed, length);
      values_[compiled_.programs.next[k]] = track.narrow(0, !loop_.is_reversed, length);
    }
    run(compiled_.stages.before);
    if (loop_.finds_root) {
      tracks.push_back(search(low));
    } else if (states > 0) {
      take_steps();
    }
    run(compiled_.stages.after);

    for (const auto& [series, k] : loop_.lasts) by_time(series).toTensor().copy_(tracks[k][loop_.is_reversed ? 0 : -1]);
    for (const auto& [series, k] : loop_.stacks)
      by_time(series).toTensor().copy_(whole(values_[value_of(loop_, compiled_, k)]));
    for (const auto& [series, k] : loop_.sums)
      by_time(series).toTensor().copy_(whole(values_[value_of(loop_, compiled_, k)]).sum(0));
  }

 private:
  c10::DimVector shape_for(int64_t times) const {
    c10::DimVector shape = loop_.lanes;
    return shape.insert(shape.begin(), times), shape;
  }
  Tensor allocate(int64_t times) const { return at::empty(shape_for(times), options_); }

  IValue by_time(const Series& series) const {
    if (!series.entries.isTensor()) return series.entries;
    Tensor x = series.entries.toTensor();
    if (x.device() != loop_.call.device) return x;  // a 0-d tensor on the CPU
    x = series.dims_after_time < 0 ? x.unsqueeze(0) : x.movedim(-1 - series.dims_after_time, 0);
    while (std::cmp_less_equal(x.dim(), loop_.lanes.size())) x = x.unsqueeze(1);
    return x;
  }

  Tensor whole(const IValue& x) const {
    const Tensor tensor =
        x.isTensor() ? on_device(x.toTensor(), loop_.call.device) : at::full({}, x.toScalar(), options_);
    return tensor.to(options_.dtype()).expand(shape_for(loop_.length));
  }

  Tensors compute(const graph::Stage& stage, c10::function_ref<IValue(const IValue&)> part_of) const {
    Graph graph = stage.graph;
    for (graph::Output& output : graph.outputs) output.type = c10::typeMetaToScalarType(options_.dtype());
    Stack arguments{at::empty({1}, options_)};
    for (const int value : stage.inputs) arguments.push_back(part_of(values_[value]));
    return GraphOp::of(std::move(graph))->call(std::move(arguments));
  }

  void run(const graph::Stage& stage) {
    if (stage.outputs.empty()) return;
    const Tensors results = compute(stage, std::identity());
    for (size_t k = 0; k < results.size(); ++k) values_[stage.outputs[k]] = results[k];
  }

  // Null if the kernel cannot hold it.
  const kernels::loops::LoopPrograms::Part* program_within() const {
    const auto stands_alone = [](const graph::Node& x) { return x.rule && x.rule->stands_alone; };
    const auto& parts = compiled_.programs.within;
    return parts.size() == 1 && std::ranges::none_of(compiled_.stages.within.graph.nodes, stands_alone) ? &parts[0]
                                                                                                        : nullptr;
  }

  RepeatPlan::Operand dense(const IValue& x) {
    if (!x.isTensor()) return {.number = x.toScalar().toDouble()};
    if (x.toTensor().device() != loop_.call.device) return {.number = x.toTensor().item<double>()};
    const bool varies = x.toTensor().dim() > std::ssize(loop_.lanes) && x.toTensor().size(0) > 1;
    const Tensor& rows =
        kept_.emplace_back(x.toTensor().to(options_.dtype()).expand(shape_for(varies ? loop_.length : 1)).contiguous());
    const int64_t row = varies * rows.stride(0) * rows.element_size();
    char* first = static_cast<char*>(const_cast<void*>(rows.const_data_ptr()));
    return {loop_.is_reversed ? first + (loop_.length - 1) * row : first, loop_.is_reversed ? -row : row};
  }

  RepeatPlan plan_of(const kernels::loops::LoopPrograms::Part& part) {
    RepeatPlan plan{*part.program, precision_of(loop_), loop_.finds_root, 0, 0, c10::multiply_integers(loop_.lanes),
                    loop_.length};
    for (const int value : part.inputs) plan.inputs[plan.input_count++] = dense(values_[value]);
    for (const int value : part.outputs) plan.outputs[plan.output_count++] = dense(values_[value]);
    return plan;
  }

  void take_steps() {
    const graph::Stage& within = compiled_.stages.within;
    for (const int value : c10::ArrayRef(within.outputs).slice(loop_.op.states))
      values_[value] = allocate(loop_.length);
    if (loop_.length == 0) return;
    if (const auto* part = program_within()) return launch(plan_of(*part), loop_.call.device);
    for (int64_t step = 0; step < loop_.length; ++step) {
      const auto row_of = [time = loop_.is_reversed ? loop_.length - 1 - step : step, this](const IValue& x) -> IValue {
        const bool varies = x.isTensor() && x.toTensor().dim() > std::ssize(loop_.lanes) && x.toTensor().size(0) > 1;
        return varies ? x.toTensor().narrow(0, time, 1) : x;
      };
      const Tensors results = compute(within, row_of);
      for (size_t k = 0; k < results.size(); ++k) row_of(values_[within.outputs[k]]).toTensor().copy_(results[k]);
    }
  }

  Tensor search(const IValue& low) {
    const auto* part = program_within();
    TORCH_CHECK_NOT_IMPLEMENTED(part, loop_.op.title, ": on a GPU, what depends on x may have at most ",
                                Program::kMostSteps, " operations and ", Program::kMostInputs,
                                " inputs, and no incomplete beta function or quantile");
    const Tensor root = allocate(1);
    values_[0] = 0., values_[compiled_.programs.next[0]] = root;
    RepeatPlan plan = plan_of(*part);
    plan.unknown = std::ranges::find(part->inputs, 0) - part->inputs.begin();
    plan.bounds[0] = dense(low), plan.bounds[1] = dense(values_[1]);
    return launch(plan, loop_.call.device), root;
  }

  const Loop& loop_;
  const Compiled& compiled_;
  const at::TensorOptions options_;
  std::vector<IValue> values_;
  Tensors kept_;  // for a launch
};

}  // namespace running

void run(const Loop& loop) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  const std::string message =
      loop.op.title + ": an integer is beyond 2^53, where float64 would round it. Subtract an offset first";
  for (const IValue& x : loop.call.operands()) {
    if (x.isTensor() && !x.toTensor().is_floating_point() && x.toTensor().element_size() == 8)
      at::_assert_async(x.toTensor().to(at::kDouble).abs().lt(0x1p53).all(), message);  // a GPU need not be waited for
  }
  loop.call.device.is_cpu() && !backends::cpu::is_simulating() ? running::run_on_cpu(loop) : running::OnGpu(loop).run();
}

}  // namespace gradops::ops::loops
