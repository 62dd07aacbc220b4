#include "ops/pointwise/launches.h"

#include "ops/graph/schedule.h"
#include "ops/pointwise/cache.h"
#include "ops/pointwise/planning.h"

namespace gradops::ops::pointwise {
namespace {

using graph::Launch, graph::kAllDims;

struct CachedSchedule : graph::Schedule {
  size_t weight() const { return launches.size() * sizeof(graph::Program); }
};

// Appends the dimensions along which each input varies, if hoisting may gain anything.
void append_dims(Words& key, const Call& call, c10::IntArrayRef sizes) {
  // One more launch costs as much as a call of a rule on about so many elements.
  const int64_t rank = sizes.size(), least = call.device.is_cpu() ? 1 << 13 : 1 << 22;
  if (rank > 64 || c10::multiply_integers(sizes) < least) return;
  uint64_t short_dims = rank < 64 ? kAllDims << rank : 0;  // along these, an intermediate would cost more than it saves
  for (int64_t d = 0; d < rank; ++d) short_dims |= uint64_t{sizes[rank - 1 - d] < 4} << d;
  for (const IValue& x : call.operands()) {
    uint64_t dims = 0;
    for (int64_t own = x.isTensor() ? x.toTensor().dim() : 0, d = 0; d < own; ++d)
      dims |= uint64_t{broadcast_stride(x.toTensor(), own - 1 - d) != 0} << d;
    key.push_back(dims ? dims | short_dims : 0);
  }
}

class Launcher {
 public:
  Launcher(const GraphOp& op, const Call& call, const Tensors& results)
      : op_(op), call_(call), opmath_(op.opmath_type(call)), values_(call.arguments.begin(), call.arguments.end()) {
    values_.append(results.begin(), results.end());
    if (const size_t k = op.reusable_output(); k < results.size()) {
      sizes_ = results[k].sizes(), strides_ = results[k].strides();
    } else {
      const Layout whole = op.ElementwiseOp::lay_out(call)[0];
      sizes_ = C10_AS_INTARRAYREF_SLOW(whole.sizes), strides_ = C10_AS_INTARRAYREF_SLOW(whole.strides);
    }
    // The half kernels keep 15 bits, which leaves bfloat16 seven for what later steps cancel. float16 would have four.
    const auto is_coarse = [](const graph::Output& x) { return !x.type && !x.sum.summed; };
    has_short_polynomials_ = call.type == at::kBFloat16 && std::ranges::all_of(op.graph.outputs, is_coarse);
  }

  c10::IntArrayRef sizes() const { return sizes_; }

  void run(const graph::Schedule& schedule) {
    values_.resize(schedule.last_reader.size());
    for (size_t k = 0; k < schedule.launches.size(); ++k) {
      run(schedule.launches[k]);
      for (const Launch::Input& input : schedule.launches[k].inputs) {
        if (input.value >= 0 && std::cmp_equal(schedule.last_reader[input.value], k)) values_[input.value] = IValue();
      }
    }
  }

 private:
  uint64_t summed_dims_of(int value) const {
    const size_t k = value - op_.operands.size();
    return k < op_.outputs.size() ? op_.graph.outputs[k].sum.summed : 0;
  }

  // Dense, in the order of the whole shape, with the size 1 outside `dims`.
  Tensor allocate(uint64_t dims, at::ScalarType type) const {
    c10::SymDimVector sizes(sizes_.begin(), sizes_.end());
    for (size_t d = 0; d < std::min<size_t>(sizes.size(), 64); ++d)
      sizes.rbegin()[d] = dims >> d & 1 ? sizes_.rbegin()[d] : 1;
    return Layout::dense(std::move(sizes), order_in_memory(strides_)).allocate(type, call_.device);
  }

  // Whether the dimensions that a sum keeps are in the order of its contiguous result.
  bool keeps_order(uint64_t summed) const {
    for (int64_t d = 0, rank = sizes_.size(), last = 0; d < rank; ++d) {
      if ((d < 64 && summed >> d & 1) || sizes_[rank - 1 - d] == 1) continue;
      if (std::exchange(last, strides_[rank - 1 - d]) > strides_[rank - 1 - d]) return false;
    }
    return true;
  }

  // A GPU sums in a rule's own kernel, with 32-bit offsets.
  bool can_sum(const Launch& launch, Arguments inputs) const {
    const auto is_near = [](const IValue& x) { return !x.isTensor() || x.toTensor().storage().nbytes() <= INT32_MAX; };
    return call_.device.is_cpu() ||
           (!launch.program && sizes_.size() <= kernels::pointwise::kMostGpuDims &&
            c10::multiply_integers(sizes_) <= INT32_MAX / 8 && std::ranges::all_of(inputs, is_near));
  }

  void run(const Launch& launch) {
    c10::SmallVector<IValue, 8> inputs;
    for (const auto& [value, constant] : launch.inputs) inputs.push_back(value < 0 ? constant : values_[value]);
    Tensors outputs;
    int summed_outputs = 0;
    uint64_t summed = 0;
    for (const int value : launch.outputs) {
      if (values_[value].isNone()) values_[value] = allocate(launch.dims, opmath_);
      const Tensor& result = values_[value].toTensor();
      const uint64_t own = summed_dims_of(value);
      const bool shrinks = own && result.numel() < c10::multiply_integers(sizes_);
      const bool sums = shrinks && can_sum(launch, inputs);
      if (sums) summed = own, summed_outputs |= 1 << outputs.size();
      outputs.push_back(shrinks && !sums           ? allocate(kAllDims, opmath_)
                        : own && !keeps_order(own) ? allocate(~own, result.scalar_type())
                                                   : result);
    }

    PointwisePlan plan;
    const bool is_whole = launch.dims == kAllDims;
    describe_tensors(plan, inputs, outputs, is_whole ? sizes_ : outputs[0].sizes(), strides_, summed_outputs, summed);
    plan.program = launch.program.get();
    plan.precision = opmath_ == at::kDouble ? kernels::kDouble : kernels::kSingle;
    if (!plan.program)
      plan.kernel = launch.rule->kernel(launch.grad_mask), std::ranges::copy(launch.parameters, plan.parameters);
    if (opmath_ == at::kFloat &&
        (plan.program ? has_short_polynomials_ : suits_half_kernel(plan, *launch.rule, inputs)))
      plan.precision = kernels::kHalf;
    ops::launch(plan, call_.device);

    for (size_t k = 0; k < outputs.size(); ++k) {
      const Tensor& result = values_[launch.outputs[k]].toTensor();
      if (!outputs[k].is_same(result)) finish_sum(result, outputs[k], summed_dims_of(launch.outputs[k]));
    }
  }

  void finish_sum(const Tensor& result, const Tensor& terms, uint64_t summed) const {
    c10::DimVector dims;
    for (; summed; summed &= summed - 1) dims.push_back(-1 - std::countr_zero(summed));
    result.copy_((terms.numel() > result.numel() ? terms.sum(dims) : terms).view_as(result));
  }

  const GraphOp& op_;
  const Call& call_;
  const at::ScalarType opmath_;
  c10::SmallVector<IValue, 12> values_;
  c10::DimVector sizes_, strides_;  // of an output that is not summed
  bool has_short_polynomials_;
};

}  // namespace

void run_launches(const GraphOp& op, const Call& call, Tensors& results) {
  Launcher launcher(op, call, results);
  if (c10::multiply_integers(launcher.sizes()) == 0) {  // then only a sum has elements
    for (const Tensor& result : results) result.zero_();
    return;
  }
  thread_local CacheByWords<CachedSchedule> schedules;
  Words key{op.serial};
  append_dims(key, call, launcher.sizes());
  launcher.run(*schedules.find(key, [&] {
    return std::make_shared<CachedSchedule>(
        CachedSchedule{graph::schedule(op.graph, c10::ArrayRef<uint64_t>(key).slice(1))});
  }));
}

}  // namespace gradops::ops::pointwise
