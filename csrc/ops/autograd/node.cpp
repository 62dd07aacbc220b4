#include "ops/autograd/node.h"

#include <ATen/SavedTensorHooks.h>
#include <torch/csrc/dynamo/compiled_autograd.h>

#include "ops/autograd/define.h"
#include "ops/autograd/modes.h"

namespace gradops::ops::inline autograd {
namespace {

namespace compiler = torch::dynamo::autograd;

torch::autograd::edge_list edges_to(Arguments operands) {
  torch::autograd::edge_list edges(operands.size());
  for (size_t k = 0; k < operands.size(); ++k) {
    if (operands[k].isTensor()) edges[k] = torch::autograd::impl::gradient_edge(operands[k].toTensor());
  }
  return edges;
}

// As in torch's own accumulation of gradients. Memory that cannot be resized may be that of a NumPy array or a file.
// A GPU's allocator makes fresh memory cheap.
bool is_ours_alone(const Tensor& grad) {
  return grad.defined() && grad.use_count() == 1 && grad.is_cpu() && grad.has_storage() && !grad.requires_grad() &&
         grad.storage().use_count() == 1 && grad.storage().resizable();
}

// The bits of the first and the last entry, or 0 if they cannot be read.
uint64_t ends_of(const Tensor& x) {
  if (!x.is_cpu() || !has_memory(x)) return 0;
  int64_t last = 0;
  for (int64_t d = 0; d < x.dim(); ++d) last += (x.size(d) - 1) * x.stride(d);
  uint64_t bits[2] = {};
  for (const int k : {0, 1})
    std::memcpy(bits + k, static_cast<const char*>(x.const_data_ptr()) + k * last * x.itemsize(), x.itemsize());
  return bits[0] ^ std::rotl(bits[1], 31);
}

}  // namespace

OpNode::OpNode(const KernelOp& op, Arguments arguments)
    : Node(edges_to(arguments.slice(0, op.derivative.operands()))), backward_{op, op.weak_from_this().lock()} {
  for (const IValue& x : arguments) backward_.arguments.push_back(x.isTensor() ? IValue(Tensor()) : x);
}

BitMask OpNode::connected() const {
  BitMask bits;
  for (size_t k = 0; k < num_outputs(); ++k) {
    if (should_compute_output(k)) bits.set(k);
  }
  return bits;
}

BitMask OpNode::wanted() const {
  BitMask bits;
  for (size_t k = 0; k < num_outputs(); ++k) {
    if (task_should_compute_output(k)) bits.set(k);
  }
  return bits;
}

void OpNode::save(const Derivative& derivative, Arguments arguments, Arguments outputs) {
  backward_.derivative = &derivative;
  const size_t first_output = backward_.op.operands.size();
  const BitMask read = derivative.saved_for(connected());
  for (size_t slot = 0; slot < read.end(); ++slot) {
    const IValue& value = slot < first_output ? arguments[slot] : outputs[slot - first_output];
    if (!read[slot] || !value.isTensor()) continue;
    saved_.emplace_back(value.toTensor(),
                        /*is_output=*/slot >= first_output && slot < first_output + derivative.outputs);
    backward_.slots.set(slot);
  }
  hooks.watch(*this, arguments, outputs[0].toTensor());
}

void OpNode::stand_for_several_ops(Arguments arguments, const BitMask& exposed, bool reads) {
  const bool has_hooks = at::SavedTensorDefaultHooks::get_hooks().has_value();
  if (num_inputs() == 1 && reads && exposed.end() == 0) return;
  several_ = std::make_unique<Several>(Several{.reads = reads});
  for (size_t k = 0; k < num_inputs(); ++k)
    several_->awaits_gradient.push_back(!input_metadata(k).was_default_constructed());
  for (size_t k = 0; k < exposed.end(); ++k) {
    if (!exposed[k]) continue;
    const Tensor& x = arguments[k].toTensor();
    several_->exposed.push_back(
        {has_hooks ? Tensor() : x, x.unsafeGetTensorImpl()->version_counter(), uint32_t(x._version()), ends_of(x)});
  }
}

std::string OpNode::name() const {
  std::string camel;
  bool starts_word = true;
  for (const char letter : backward_.op.title) {
    if (std::isalnum(letter)) camel += static_cast<char>(starts_word ? std::toupper(letter) : letter);
    starts_word = !std::isalnum(letter);
  }
  return camel + "Backward";
}

GRADOPS_HOT void OpNode::release_variables() {
  const std::lock_guard lock(mutex_);
  if (several_ && (!several_->reads || std::ranges::count(several_->awaits_gradient, true))) return;
  if (several_) several_->exposed.clear();
  for (auto& saved : saved_) saved.reset_data();
}

Tensors OpNode::unpack() {
  const std::lock_guard lock(mutex_);
  Tensors tensors;
  for (const auto& saved : saved_) tensors.push_back(saved.unpack(getptr()));
  return tensors;
}

GRADOPS_RARE void OpNode::note_backward(const variable_list& grads) {
  const std::lock_guard lock(mutex_);
  for (size_t k = 0; k < grads.size(); ++k)
    several_->awaits_gradient[k] = several_->awaits_gradient[k] && !grads[k].defined();
  for (const auto& [x, counter, version, ends] : several_->exposed) {
    const bool is_intact = x.defined() ? std::cmp_equal(x._version(), version) && ends_of(x) == ends
                                       : counter.current_version() == version;
    TORCH_CHECK(is_intact,
                "gradops.fuse: an input of a fused run, which its gradient needs, has been modified by an inplace "
                "operation. Give the fused function a clone of that tensor, or write to a clone");
  }
}

GRADOPS_HOT variable_list OpNode::apply(variable_list&& grads) {
  const auto shape_of = [this](size_t k) {
    return next_edge(k).function->input_metadata(next_edge(k).input_nr).shape_as_dim_vector();
  };
  if (several_) note_backward(grads);
  return backward_(grads, unpack(), wanted(), shape_of, is_ours_alone(grads[0]), filter.get());
}

variable_list OpNode::Backward::operator()(const variable_list& grads, Tensors saved, BitMask wanted,
                                           decltype(Context::shape_of) shape_of, bool owns_grad,
                                           BackwardFilter* filter) const {
  variable_list results(derivative->operands());
  if (wanted.end() == 0 || std::none_of(grads.begin(), grads.end(), std::mem_fn(&Tensor::defined))) return results;
  Context context{op, arguments, Tensors(op.outputs.size()), std::move(wanted)};
  context.shape_of = shape_of;
  if (owns_grad) context.reusable_grad = &grads[0];
  for (const Tensor& x : saved) check_storage(op, "a saved tensor", x);
  auto next = saved.begin();
  for (size_t slot = 0; slot < slots.end(); ++slot) {
    if (!slots[slot]) continue;
    if (slot < op.operands.size()) {
      context.arguments[slot] = std::move(*next++);
    } else {
      context.outputs[slot - op.operands.size()] = std::move(*next++);
    }
  }
  // An embedding of a computed weight may send a sparse gradient, and a sparse optimizer needs it to stay so.
  const bool is_sparse = grads[0].defined() && grads[0].is_sparse();
  Tensors dense;
  for (const Tensor& grad : grads) dense.push_back(!grad.defined() || is_dense(grad) ? grad : grad.to_dense());
  const FullPrecision guard;
  Tensors computed = filter ? filter->backward(*derivative, dense, context) : derivative->backward(dense, context);
  for (size_t k = 0; k < computed.size(); ++k) {
    if (!context.wants(k) || !computed[k].defined()) continue;
    const bool keeps_places = is_sparse && op.promotes && grads.size() == 1 &&
                              computed[k].sizes() == grads[0].sizes() &&
                              (!shape_of || shape_of(k) == grads[0].sym_sizes());
    results[k] = keeps_places ? computed[k].sparse_mask(grads[0].coalesce()) : std::move(computed[k]);
  }
  return results;
}

void OpNode::compiled_args(compiler::CompiledNodeArgs& key) const {
  key.collect(backward_.op.identity());
  key.collect(reinterpret_cast<size_t>(filter ? filter->stand_in() : nullptr));
  for (const BitMask& mask : {wanted(), backward_.slots}) {
    key.collect(mask.end());
    for (size_t k = 0; k < mask.end(); ++k) key.collect(mask[k]);
  }
  for (const IValue& constant : backward_.arguments) {
    key.collect(constant.tagKind());
    if (constant.isScalar()) {
      key.collect(constant.toScalar());  // by its bits: a hash would confuse 0 with -0
    } else if (!constant.isTensor()) {
      key.collect(constant, /*nested=*/true);
    }
  }
  for (const auto& saved : saved_) key.collect(saved, /*is_output=*/true);  // as unpack() does
}

// Puts one call into the graph, whose arguments are the proxies that stand in for the saved tensors.
variable_list OpNode::apply_with_saved(const variable_list& grads, compiler::SwapSavedVariables& proxies) {
  for (auto& saved : saved_) proxies.before(saved);
  const Tensors tensors = unpack();
  for (auto& saved : saved_) proxies.after(saved);

  const auto call = [backward = backward_, wanted = wanted(), own = filter ? filter->stand_in() : nullptr](
                        const variable_list& given, const Stack& saved) {
    return backward(given, tensors_of(saved), wanted, {}, /*owns_grad=*/false, own);
  };
  const auto& python = compiler::getPyCompilerInterface();
  const std::vector<at::TypePtr> schema(tensors.size(), at::TensorType::get());
  const std::string bound = python->bind_function(proxies.get_py_compiler(), name(), call, schema,
                                                  /*is_custom_function=*/true, /*is_traceable=*/true);
  const auto edges = compiler::get_input_metadata(next_edges());
  return python->call_function(proxies.get_py_compiler(), "apply_functional", bound, grads,
                               Stack(tensors.begin(), tensors.end()),
                               compiler::IValuePacker<std::remove_const_t<decltype(edges)>>::pack(edges));
}

}  // namespace gradops::ops::inline autograd
