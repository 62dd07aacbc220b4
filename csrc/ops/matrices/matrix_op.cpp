#include "ops/matrices/matrix_op.h"

#include "ops/autograd/define.h"
#include "ops/autograd/modes.h"

namespace gradops::ops::matrices {
namespace {

int64_t rank_of(const Slot& slot) { return static_cast<int64_t>(std::strlen(slot.shape)); }

// The size that a letter of a slot's shape stands for, read from the first operand that has the letter.
c10::SymInt size_named(char letter, const Call& call) {
  if (std::isdigit(letter)) return letter - '0';
  if (std::isupper(letter) && call.option("full_matrices").toBool()) return size_named(std::tolower(letter), call);
  if (!std::islower(letter)) return std::min(size_named('m', call), size_named('n', call), less);
  for (size_t k = 0; k < call.op.operands.size(); ++k) {
    const Slot& slot = call.op.operands[k];
    const char* found = slot.shape ? std::strchr(slot.shape, letter) : nullptr;
    if (found) return call.operand(k).sym_size(found - slot.shape - rank_of(slot));
  }
  TORCH_CHECK(false, call.op.title, ": no operand has the size ", letter);
}

std::string in_words(const Call& call, size_t operand, bool has_rank) {
  const std::string_view shape = call.op.operands[operand].shape;
  const char* thing = shape.size() == 1 ? "a vector" : shape[0] == shape[1] ? "a square matrix" : "a matrix";
  if (!has_rank || (operand == 0 && std::isalpha(shape[0]))) return c10::str(thing, " or a batch of them");
  c10::SymDimVector sizes;
  for (const char letter : shape) sizes.push_back(size_named(letter, call));
  return c10::str(thing, " of the shape ", c10::SymIntArrayRef(sizes), " or a batch of them");
}

void raise_on_failure(const std::string& title, const char* failure, const Tensor& info_anywhere) {
  const Tensor info = info_anywhere.is_cpu() ? info_anywhere : info_anywhere.cpu();
  const int *first = info.const_data_ptr<int>(), *found = std::find_if(first, first + info.numel(), std::identity());
  if (found == first + info.numel()) return;
  c10::DimVector index(info.dim());
  for (int64_t d = info.dim() - 1, rest = found - first; d >= 0; rest /= info.size(d--)) index[d] = rest % info.size(d);
  TORCH_CHECK_LINALG(false, title, ": the matrix ",
                     index.empty() ? "" : c10::str("at the batch index ", c10::IntArrayRef(index), " "), failure, " ",
                     *found);
}

// Replaces `tensor` by a contiguous copy if its batch dimensions cannot be merged into one stride.
kernels::matrices::MatrixOperand describe(Tensor& tensor, int64_t rank, c10::IntArrayRef batch) {
  const int64_t own = tensor.dim() - rank;
  const auto merged = merge<1>(contiguous_order(batch.size()), batch, [&](size_t, int64_t dim) {
    return broadcast_stride(tensor, dim - (std::ssize(batch) - own));
  });
  if (merged.size() > 1 && tensor.numel() > 0) {
    c10::DimVector sizes(batch);
    sizes.append(tensor.sizes().begin() + own, tensor.sizes().end());
    return describe(tensor = tensor.expand(sizes).contiguous(), rank, batch);
  }
  return {const_cast<void*>(tensor.const_data_ptr()),
          rank > 0 ? tensor.size(own) : 1,
          rank > 1 ? tensor.size(own + 1) : 1,
          merged.empty() ? 0 : merged[0].strides[0],
          rank > 0 ? tensor.stride(own) : 1,
          rank > 1 ? tensor.stride(own + 1) : 1,
          tensor.element_size()};
}

class MatrixOp final : public KernelOp {
 public:
  MatrixOp(Op op, Method method, Derivative derivative)
      : KernelOp(std::move(op), std::move(derivative)), method_(method) {
    TORCH_CHECK(operands.size() + outputs.size() <= kernels::matrices::kMostMatrices, title,
                ": has more operands and outputs than kernels/matrices/plan.h allows");
  }

  const char* kind() const override { return "matrices"; }

  c10::SymDimVector broadcast_shape(size_t operand, Arguments arguments) const override {
    const c10::SymIntArrayRef sizes = arguments[operand].toTensor().sym_sizes();
    return c10::SymDimVector(sizes.slice(0, std::max<int64_t>(std::ssize(sizes) - rank_of(operands[operand]), 0)));
  }

  Layouts lay_out(const Call& call) const override {
    check_shapes(call);
    if (method_.check) method_.check(call);
    const c10::SymDimVector batch = broadcast(call);
    Layouts layouts;
    for (const Slot& output : outputs) {
      c10::SymDimVector sizes = batch;
      for (const char letter : std::string_view(output.shape)) sizes.push_back(size_named(letter, call));
      c10::DimVector order = contiguous_order(sizes.size());
      const bool by_columns = output.storage == Slot::kAsOptionSays ? call.option("by_columns").toBool()
                                                                    : output.storage == Slot::kByColumns;
      // As in torch, a batch of vectors counts as a matrix here.
      if (by_columns && sizes.size() >= 2) std::swap(order[0], order[1]);
      layouts.push_back(Layout::dense(std::move(sizes), order));
    }
    return layouts;
  }

  void run(const Call& call, Tensors& results) const override {
    const auto [least, size] = sides_of(call);
    Tensors computed;
    const bool runs_singly = method_.runs_singly && suits_single_kernel(call.operand(0));
    if (method_.algorithm < 0 || (!method_.takes_any_size && !runs_singly && size > kernels::matrices::kLargestSize)) {
      TORCH_CHECK_NOT_IMPLEMENTED(method_.large, title, ": takes sizes up to ", kernels::matrices::kLargestSize,
                                  ", but got ", size);
      const FullPrecision guard;
      computed = method_.large(call);
      take_outputs(computed, results);
    }
    if (computed.empty()) run_kernel(call, results, size, least < size, runs_singly);
    if (method_.failure) raise_on_failure(call.options()[0].toStringRef(), method_.failure, results.back());
  }

 private:
  // The least and the largest of the sizes that choose the kernel.
  std::pair<int64_t, int64_t> sides_of(const Call& call) const {
    int64_t least = rank_of(operands[0]) == 0 ? 1 : call.operand(0).size(-rank_of(operands[0])), most = least;
    for (size_t k = 0; k < operands.size() && method_.takes_any_shape; ++k) {
      for (const int64_t size : call.operand(k).sizes().slice(call.operand(k).dim() - rank_of(operands[k])))
        least = std::min(least, size), most = std::max(most, size);
    }
    return {least, most};
  }

  void run_kernel(const Call& call, Tensors& results, int64_t side, bool is_oblong, bool runs_singly) const {
    const c10::IntArrayRef batch = results[0].sizes().slice(0, results[0].dim() - rank_of(outputs[0]));
    kernels::matrices::MatrixPlan plan{method_.algorithm, call.type == at::kDouble, c10::multiply_integers(batch)};
    Tensors inputs = tensors_of(call.operands()), written = results;
    for (size_t k = 0; k < inputs.size(); ++k) plan.operands[k] = describe(inputs[k], rank_of(operands[k]), batch);
    for (size_t k = 0; k < written.size(); ++k) {
      plan.operands[inputs.size() + k] = describe(written[k], rank_of(outputs[k]), batch);
    }
    plan.by_columns = method_.by_columns;
    plan.side = side, plan.is_oblong = is_oblong, plan.runs_singly = runs_singly;
    plan.input_count = static_cast<int>(inputs.size());
    read_options(call.options(), plan.options);
    launch(plan, call.device);
    for (size_t k = 0; k < written.size(); ++k) {
      if (!written[k].is_same(results[k])) results[k].copy_(written[k]);
    }
  }

  Method method_;
};

}  // namespace

bool suits_single_kernel(const Tensor& x) {
  constexpr int64_t kLargest = kernels::matrices::kLargestSingle;
  return is_readable(x) && x.size(-1) > kernels::matrices::kLargestSize &&
         x.numel() * x.size(-1) <= kLargest * kLargest * kLargest;
}

void check_shapes(const Call& call) {
  for (size_t k = 0; k < call.op.operands.size(); ++k) {
    const Slot& slot = call.op.operands[k];
    if (!slot.shape) continue;
    const Tensor& x = call.operand(k);
    if (x.dim() < rank_of(slot)) call.require(false, k, in_words(call, k, false).c_str());
    for (int64_t d = 0; d < rank_of(slot); ++d) {
      TORCH_SYM_CHECK(x.sym_size(d - rank_of(slot)).sym_eq(size_named(slot.shape[d], call)), call.op.title, ": ",
                      slot.name, " must be ", in_words(call, k, true), ", but has the shape ", x.sym_sizes());
    }
  }
}

void define(torch::Library& library, Op op, Method method, Derivative derivative) {
  if (op.title.empty()) op.title = "gradops.linalg." + op.name;
  op.name = "_matrices_" + op.name;
  op.promotes = op.takes_halves = false;
  Method quiet = method;
  quiet.failure = nullptr;
  define_kernels(library, *new MatrixOp(op, quiet, derivative));
  if (!method.failure) return;
  op.name += "_or_raise";
  op.options = c10::str("str title", op.options.empty() ? "" : ", ", op.options);
  op.may_wait = true;
  define_kernels(library, *new MatrixOp(std::move(op), method, std::move(derivative)));
}

void define_public(torch::Library& library, Op op, Function function) {
  if (!function.forward) {
    const KernelOp& with_kernels = op_named(op.name);
    op.operands = with_kernels.operands;
    op.outputs = with_kernels.outputs;
    op.options = with_kernels.options;
    function = calling([&](const Call& call) { return KernelCall{with_kernels, call.arguments.vec()}; });
  }
  if (op.title.empty()) op.title = "gradops.linalg." + op.name;
  op.takes_halves = false;
  const auto checked = [](auto inner) {
    return [inner](const Call& call, const auto&... rest) {
      check_shapes(call);
      return inner(call, rest...);
    };
  };
  define_function(library, std::move(op),
                  {checked(function.forward), checked(function.backward), function.differentiable});
}

const KernelOp& op_named(std::string_view name) { return kernel_op(std::string("_matrices_").append(name)); }

KernelCall fallible_call(const Call& caller, bool raises, const std::string& name, Stack arguments) {
  const KernelOp& op = op_named(raises ? name + "_or_raise" : name);
  if (raises) arguments.insert(arguments.begin() + op.operands.size(), caller.op.title);
  return {op, std::move(arguments)};
}

}  // namespace gradops::ops::matrices
