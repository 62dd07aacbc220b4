#include "ops/loops/scan.h"

#include "ops/loops/running.h"
#include "ops/loops/scan_derivatives.h"
#include "ops/pointwise/cache.h"
#include "ops/pointwise/lists.h"

namespace gradops::ops::loops {
namespace scanning {

std::optional<c10::OperatorHandle> handle;

ScanOp::Pointer find(Arguments constants) {
  thread_local pointwise::Cache<std::string, ScanOp> scans;
  return scans.find(LoopOp::key_of("_scan", constants), [&] { return std::make_shared<ScanOp>(constants.vec()); });
}

size_t count_states(const std::string& roles) { return std::min(roles.find_first_not_of("sk"), roles.size()); }

Op descriptor_of(const Graph& graph, const std::string& roles) {
  const size_t states = count_states(roles);
  bool fits = roles.size() == graph.input_count() && roles.find_first_not_of("xc", states) == roles.npos &&
              roles.find(kSequence) != roles.npos && states <= graph.outputs.size();
  for (size_t k = 0; fits && k < roles.size(); ++k) fits = roles[k] != kSequence || !graph.is_number[k];
  for (size_t k = 0; k < graph.outputs.size(); ++k)
    fits &= graph.outputs[k].type && !(k < states && graph.outputs[k].sum.summed);
  TORCH_CHECK_VALUE(fits, "gradops.scan: the roles do not fit the graph of the step");

  Op op = pointwise::with_slots_of(graph, {.name = "_scan", .title = "gradops.scan", .handle = handle});
  for (size_t k = 0; k < roles.size(); ++k)
    op.operands[k].name = k < states ? "a state" : roles[k] == kSequence ? "an input" : "a tensor that the step reads";
  for (size_t k = 0; k < states; ++k) {
    const at::ScalarType type = *op.outputs[k].type;
    if (roles[k] == kKeptState)
      op.outputs.push_back({.name = "the states", .type = at::isReducedFloatingType(type) ? at::kFloat : type});
  }
  return op;
}

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  handle = pointwise::define_on_lists(
      library, "_scan", "str graph, str roles, int dims_after_time, bool reverse",
      [](Arguments constants) -> std::shared_ptr<const KernelOp> { return find(constants); });
}

}  // namespace scanning

ScanOp::Pointer ScanOp::of(const GraphOp& step, std::string roles, int64_t dims_after_time, bool is_reversed) {
  return scanning::find({step.text, std::move(roles), dims_after_time, is_reversed});
}

ScanOp::ScanOp(Stack constants) : ScanOp(GraphOp::of_text(constants[0].toStringView()), constants) {}

ScanOp::ScanOp(const GraphOp::Pointer& step, const Stack& given)
    : LoopOp(scanning::descriptor_of(step->graph, given[1].toStringRef()),
             derivative_of_scan(step->graph, given[1].toStringRef()), step,
             scanning::count_states(given[1].toStringRef()), given),
      roles(constants[1].toStringRef()),
      dims_after_time(constants[2].toInt()),
      is_reversed(constants[3].toBool()) {}

c10::SymDimVector ScanOp::broadcast_shape(size_t operand, Arguments arguments) const {
  c10::SymDimVector sizes(arguments[operand].toTensor().sym_sizes());
  if (roles[operand] != kSequence) return sizes;
  TORCH_CHECK_VALUE(dims_after_time >= 0 && dims_after_time < std::ssize(sizes), title, ": an input of the shape ",
                    c10::SymIntArrayRef(sizes), " has no dimension with ", dims_after_time, " others after it");
  sizes.erase(sizes.end() - 1 - dims_after_time);
  return sizes;
}

c10::SymInt ScanOp::length_of(const Call& call) const {
  const c10::SymInt length = call.operand(roles.find(kSequence)).sym_size(-1 - dims_after_time);
  for (size_t k = 0; k < roles.size(); ++k) {
    if (roles[k] != kSequence) continue;
    const c10::SymInt own = call.operand(k).sym_size(-1 - dims_after_time);
    TORCH_SYM_CHECK(own.sym_eq(length), title, ": the inputs must have one length along dim, but have ", length,
                    " and ", own);
  }
  return length;
}

KernelOp::Layouts ScanOp::lay_out(const Call& call) const {
  const c10::SymDimVector lanes = broadcast(call);
  c10::SymDimVector sizes = lanes;
  sizes.insert(sizes.end() - dims_after_time, length_of(call));
  Layouts layouts;
  for (size_t k = 0; k < outputs.size(); ++k) {
    const bool is_kept = k >= step->outputs.size(),
               is_stacked = is_kept || (k >= states && !step->graph.outputs[k].sum.summed);
    c10::DimVector order = contiguous_order(lanes.size() + is_stacked);
    if (is_kept && dims_after_time == 0) std::ranges::rotate(order, order.begin() + 1);  // it then needs no transposing
    layouts.push_back(Layout::dense(is_stacked ? sizes : lanes, order));
  }
  return layouts;
}

void ScanOp::run(const Call& call, Tensors& results) const {
  const c10::SymDimVector lanes = broadcast(call);
  Loop loop{
      *this, call, false, is_reversed, c10::DimVector(C10_AS_INTARRAYREF_SLOW(lanes)), length_of(call).expect_int()};
  for (size_t k = 0; k < roles.size(); ++k)
    loop.inputs.push_back({call.arguments[k], roles[k] == kSequence ? dims_after_time : -1});
  for (size_t k = 0, kept = step->outputs.size(); k < step->outputs.size(); ++k) {
    if (k < states) {
      loop.lasts.push_back({{results[k]}, int(k)});
      if (roles[k] == kKeptState) loop.stacks.push_back({{results[kept++], dims_after_time}, int(k)});
    } else if (step->graph.outputs[k].sum.summed) {
      loop.sums.push_back({{results[k]}, int(k)});
    } else {
      loop.stacks.push_back({{results[k], dims_after_time}, int(k)});
    }
  }
  loops::run(loop);
}

}  // namespace gradops::ops::loops
