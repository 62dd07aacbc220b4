#include "ops/rows/row_op.h"

#include "ops/autograd/define.h"
#include "ops/core/types.h"

namespace gradops::ops::rows {
namespace {

using kernels::rows::kFirstNumber, kernels::rows::kFirstOutput, kernels::rows::kPlaces;

bool has_rows(const Slot& slot) { return slot.shape[0] != 0; }

// The tensors of a call, indexed as in RowPlan::operands, and the order in which to iterate over their dimensions.
struct Walk {
  // False if the strides do not fit a plan.
  [[gnu::hot]] bool try_to_run(kernels::rows::RowPlan& plan) const {
    const auto stride_of = [&](size_t place, int64_t dim) -> int64_t {
      const Tensor& tensor = tensors[place];
      if (!tensor.defined()) return 0;
      int64_t from_end = sizes.size() - dim;
      if (!has_rows[place] && std::ranges::count(reduced, dim)) return 0;
      if (!has_rows[place] && !keepdim) from_end -= std::ranges::count_if(reduced, [=](int64_t d) { return d > dim; });
      return broadcast_stride(tensor, tensor.dim() - from_end);
    };
    auto across = merge<kPlaces>(kept, sizes, stride_of), along = merge<kPlaces>(reduced, sizes, stride_of);
    if (std::ranges::count(along, 0, &Stretch<kPlaces>::size)) along = {{0}};  // empty rows, whatever their strides
    if (across.size() > 2 || along.size() > 1) return false;
    across.resize(2);
    along.resize(1);
    plan.outer = across[1].size;
    plan.inner = across[0].size;
    plan.length = along[0].size;
    for (int k = 0; k < kPlaces; ++k) {
      if (!tensors[k].defined()) continue;
      plan.row_places |= has_rows[k] << k;
      plan.operands[k] = {static_cast<char*>(const_cast<void*>(tensors[k].const_data_ptr())),
                          *kernel_type(tensors[k].scalar_type()), across[1].strides[k], across[0].strides[k],
                          along[0].strides[k]};
    }
    launch(plan, tensors[0].device());
    return true;
  }

  // Runs on dense row-major copies of the tensors with one number per row, and with `copies_rows` of all tensors.
  bool try_with_copies(kernels::rows::RowPlan& plan, bool copies_rows) const {
    c10::DimVector order = reduced;
    order.append(kept.begin(), kept.end());
    Walk copy = *this;
    copy.keepdim = true;
    Tensor views[kPlaces];  // with the reduced dimensions in place
    for (int k = 0; k < kPlaces; ++k) {
      if (!tensors[k].defined() || (has_rows[k] && !copies_rows)) continue;
      c10::SymDimVector shape(c10::fromIntArrayRefSlow(sizes));
      views[k] = tensors[k];
      for (size_t n = 0; n < reduced.size() && !has_rows[k]; ++n) {
        const int64_t from_end = reduced[n] - static_cast<int64_t>(sizes.size());
        shape[reduced[n]] = 1;
        if (!keepdim && views[k].dim() + 1 >= -from_end) views[k] = views[k].unsqueeze(from_end);
      }
      copy.tensors[k] = Layout::dense(shape, order).allocate(tensors[k].scalar_type(), tensors[k].device());
      if (k < kFirstOutput) copy.tensors[k].copy_(views[k]);
    }
    if (!copy.try_to_run(plan)) return false;
    for (int k = kFirstOutput; k < kPlaces; ++k) {
      if (views[k].defined()) views[k].copy_(copy.tensors[k]);
    }
    return true;
  }

  c10::DimVector sizes;
  bool keepdim;
  c10::DimVector kept, reduced;  // innermost first. Rows go in logical order, so strides change no result.
  Tensor tensors[kPlaces];
  bool has_rows[kPlaces];
};

class RowOp final : public KernelOp {
 public:
  RowOp(Op op, Method method, Derivative derivative) : KernelOp(std::move(op), std::move(derivative)), method_(method) {
    const auto rows = std::ranges::count_if(operands, has_rows), numbers = std::ssize(operands) - rows;
    TORCH_CHECK(has_rows(operands[0]) && std::ranges::is_partitioned(operands, has_rows) &&
                    std::ranges::is_partitioned(outputs, has_rows),
                title, ": the operands must begin with a row, and rows must come before numbers");
    TORCH_CHECK(rows <= kernels::rows::kMostRows && numbers <= kernels::rows::kMostNumbers &&
                    outputs.size() <= kernels::rows::kMostResults,
                title, ": has more operands or outputs than kernels/rows/plan.h allows");
    row_operands_ = rows;
  }

  const char* kind() const override { return "rows"; }

  c10::SymDimVector broadcast_shape(size_t operand, Arguments arguments) const override {
    c10::SymDimVector sizes(arguments[operand].toTensor().sym_sizes());
    if (has_rows(operands[operand]) || keepdim_in(arguments)) return sizes;
    const c10::DimVector dims = dims_in(arguments);
    for (auto dim = dims.rbegin(); dim != dims.rend(); ++dim) {
      if (*dim < 0 && std::ssize(sizes) + 1 >= -*dim) sizes.insert(sizes.end() + 1 + *dim, 1);
    }
    return sizes;
  }

  // As in torch, reduced outputs are contiguous, and outputs with rows follow the strides of the operands.
  [[gnu::hot]] Layouts lay_out(const Call& call) const override {
    const Tensor* plain = plain_rows(call);
    const c10::SymDimVector sizes = plain ? c10::SymDimVector(plain->sym_sizes()) : broadcast(call);
    const c10::DimVector dims = dims_in(call.arguments);
    const bool keepdim = keepdim_in(call.arguments);
    c10::SymDimVector of_numbers = sizes;
    for (size_t k = 0; k < dims.size(); ++k) {
      TORCH_CHECK_INDEX(dims[k] < 0 && dims[k] > (k ? dims[k - 1] : -std::ssize(sizes) - 1), title,
                        ": takes negative dimensions, in rising order");
      of_numbers.end()[dims[k]] = 1;
      if (!keepdim) of_numbers.erase(of_numbers.end() + dims[k]);
      for (size_t n = row_operands_; n < operands.size() && keepdim; ++n) {
        call.require(call.operand(n).dim() < -dims[k] || call.operand(n).sym_size(dims[k]) == 1, n, "one number a row");
      }
    }
    Layouts layouts;
    for (const Slot& output : outputs) {
      layouts.push_back(!has_rows(output) ? Layout::dense(of_numbers, contiguous_order(of_numbers.size()))
                        : plain           ? Layout{sizes, c10::SymDimVector(plain->sym_strides())}
                                          : Layout::elementwise(sizes, call.operands().slice(0, row_operands_)));
    }
    return layouts;
  }

  [[gnu::hot]] void run(const Call& call, Tensors& results) const override {
    if (const Tensors computed = method_.first ? method_.first(call) : Tensors(); !computed.empty()) {
      return take_outputs(computed, results);
    }
    const Tensor* plain = plain_rows(call);
    const c10::SymDimVector sizes = plain ? c10::SymDimVector(plain->sym_sizes()) : broadcast(call);
    Walk walk{c10::DimVector(C10_AS_INTARRAYREF_SLOW(sizes)), keepdim_in(call.arguments)};
    for (const int64_t dim : dims_in(call.arguments)) walk.reduced.insert(walk.reduced.begin(), dim + sizes.size());
    for (const int64_t dim :
         plain ? contiguous_order(sizes.size()) : elementwise_order(call.operands().slice(0, row_operands_), sizes)) {
      if (!std::ranges::count(walk.reduced, dim)) walk.kept.push_back(dim);
    }
    for (size_t k = 0; k < operands.size(); ++k) {
      const size_t place = k < row_operands_ ? k : kFirstNumber + k - row_operands_;
      walk.tensors[place] = call.operand(k);
      walk.has_rows[place] = k < row_operands_;
    }
    for (size_t k = 0; k < outputs.size(); ++k) {
      walk.tensors[kFirstOutput + k] = results[k];
      walk.has_rows[kFirstOutput + k] = has_rows(outputs[k]);
    }
    kernels::rows::RowPlan plan{method_.algorithm, *kernel_type(call.type)};
    plan.scans = method_.scans;
    read_options(call.options().slice(2), plan.options);
    const bool ran = walk.try_to_run(plan) || walk.try_with_copies(plan, false) || walk.try_with_copies(plan, true);
    TORCH_INTERNAL_ASSERT(ran);
  }

 private:
  // The first operand, if all rows are contiguous and of its shape, and there is no number to broadcast.
  const Tensor* plain_rows(const Call& call) const {
    return row_operands_ == operands.size() ? common_contiguous_tensor(call.operands()) : nullptr;
  }
  c10::DimVector dims_in(Arguments arguments) const { return arguments[operands.size()].toDimVector(); }
  bool keepdim_in(Arguments arguments) const { return arguments[operands.size() + 1].toBool(); }

  Method method_;
  size_t row_operands_;
};

}  // namespace

void define(torch::Library& library, Op op, Method method, Derivative derivative) {
  if (op.title.empty()) op.title = "gradops." + op.name;
  op.name = "_rows_" + op.name;
  op.options = c10::str("int[] dims, bool keepdim", op.options.empty() ? "" : ", ", op.options);
  op.promotes = false;
  define_kernels(library, *new RowOp(std::move(op), method, std::move(derivative)));
}

const KernelOp& op_named(std::string_view name) { return kernel_op(std::string("_rows_").append(name)); }

}  // namespace gradops::ops::rows
