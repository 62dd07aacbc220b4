// The reductions' kernel for CPU, CUDA and Meta.
#include "cpu/run.h"
#include "cuda/run.h"
#include "ops/checks.h"
#include "ops/geometry.h"
#include "ops/reduce/routine.h"
#include "ops/types.h"

namespace gradops::ops::reductions {
namespace {

using reduce::kPlaces;
using Operands = std::array<Tensor, kPlaces>;

// Neighbouring dimensions that every operand walks with one stride.
struct Run {
  int64_t size = 1;
  std::array<int64_t, kPlaces> strides{};
};

// `dims` lead from the fastest to the slowest.
c10::SmallVector<Run, 4> merge(const Geometry& geometry, const Operands& operands, c10::IntArrayRef dims) {
  c10::SmallVector<Run, 4> runs;
  for (const int64_t dim : dims) {
    Run run{geometry.sizes[dim].expect_int()};
    if (run.size == 1) continue;
    bool continues = !runs.empty();
    for (int k = 0; k < kPlaces; ++k) {
      if (operands[k].defined()) run.strides[k] = geometry.stride_of(operands[k], dim).expect_int();
      continues = continues && run.strides[k] == runs.back().strides[k] * runs.back().size;
    }
    if (continues) {
      runs.back().size *= run.size;
    } else {
      runs.push_back(run);
    }
  }
  return runs;
}

struct Call {
  const Routine& routine;
  const Geometry& geometry;
  c10::DimVector kept, reduced;  // from the fastest. A row's order is the logical one, so strides change no bits.

  bool has_rows(int place) const {
    return place < reduce::kNumber || (place > reduce::kNumber && routine.shapes != Routine::kRowsToNumber);
  }

  c10::SymDimVector sizes_at(int place) const {
    c10::SymDimVector sizes = geometry.sizes;
    for (const int64_t dim : reduced) sizes[dim] = has_rows(place) ? sizes[dim] : 1;
    return sizes;
  }

  Tensor make_like(int place, const Tensor& like, c10::IntArrayRef order) const {
    const c10::SymDimVector sizes = sizes_at(place);
    return make_output(sizes, dense_strides(sizes, order), like.scalar_type(), like.device());
  }

  // False if the operands' strides do not fit a plan.
  bool try_to_run(const Operands& operands) const {
    auto rows = merge(geometry, operands, kept), along = merge(geometry, operands, reduced);
    if (rows.size() > 2 || along.size() > 1) return false;
    rows.resize(2);
    along.resize(1);
    reduce::Plan plan{routine.algorithm, *plan_type(operands[0].scalar_type()), rows[1].size, rows[0].size,
                      along[0].size};
    for (int k = 0; k < kPlaces; ++k) {
      if (!operands[k].defined()) continue;
      plan.operands[k] = {static_cast<char*>(const_cast<void*>(operands[k].const_data_ptr())), rows[1].strides[k],
                          rows[0].strides[k], has_rows(k) ? along[0].strides[k] : 0};
    }
    if (operands[0].is_cpu()) {
      cpu::run(plan);
    } else if constexpr (cuda::kBuilt) {
      cuda::run(plan, operands[0].device().index());
    }
    return true;
  }

  void run(const Operands& operands) const {
    if (try_to_run(operands)) return;
    c10::DimVector order = reduced;
    order.append(kept.begin(), kept.end());
    Operands copies;
    for (int k = 0; k < kPlaces; ++k) {
      if (operands[k].defined()) copies[k] = make_like(k, operands[k], order);
      if (operands[k].defined() && k < reduce::kFirstOutput) copies[k].copy_(operands[k]);
    }
    const bool ran = try_to_run(copies);
    TORCH_INTERNAL_ASSERT(ran);
    for (int k = reduce::kFirstOutput; k < kPlaces && operands[k].defined(); ++k) operands[k].copy_(copies[k]);
  }
};

}  // namespace

void compute(const Routine& routine, Stack& stack) {
  const Stack arguments = torch::jit::pop(stack, routine.inputs.size() + 1);
  const Arguments inputs = Arguments(arguments).slice(0, routine.inputs.size());
  const auto title = [&] { return std::string("gradops.") + routine.name; };
  const auto name_of = [&](int input) { return routine.inputs[input]; };
  const c10::Device device = common_device({title, name_of}, inputs);
  const Geometry geometry(inputs, 0, broadcast_shape({title, name_of}, inputs));

  // The public ops check their arguments with better words. This guards the kernels' memory.
  Operands operands;
  for (size_t k = 0; k < inputs.size(); ++k) {
    const Tensor& input = inputs[k].toTensor();
    const at::ScalarType type = input.scalar_type();
    TORCH_CHECK_TYPE(input.is_floating_point() && plan_type(type) && type == inputs[0].toTensor().scalar_type() &&
                         input.device() == device,
                     title(), ": takes tensors of one float type, on one device");
    const bool is_number = routine.shapes == Routine::kRowsAndNumberToRows && k + 1 == inputs.size();
    operands[is_number ? size_t{reduce::kNumber} : k] = input;
  }
  Call call{routine, geometry};
  const auto rank = static_cast<int64_t>(geometry.sizes.size());
  for (const int64_t dim : arguments.back().toDimVector()) {
    TORCH_CHECK_INDEX(dim < 0 && dim + rank > (call.reduced.empty() ? -1 : call.reduced[0]), title(),
                      ": takes negative dimensions, in rising order");
    call.reduced.insert(call.reduced.begin(), dim + rank);
  }
  for (const int64_t dim : geometry.order) {
    if (std::find(call.reduced.begin(), call.reduced.end(), dim) == call.reduced.end()) call.kept.push_back(dim);
  }

  for (size_t k = 0; k < routine.output_count; ++k) {
    stack.emplace_back(operands[reduce::kFirstOutput + k] =
                           call.make_like(reduce::kFirstOutput, operands[0], geometry.order));
  }
  if (!device.is_meta() && operands[reduce::kFirstOutput].numel() > 0) call.run(operands);
}

}  // namespace gradops::ops::reductions
