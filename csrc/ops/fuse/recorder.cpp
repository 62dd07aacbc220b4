#include "ops/fuse/recorder.h"

#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/graph_task.h>

#include "ops/autograd/modes.h"
#include "ops/core/types.h"
#include "ops/fuse/execute.h"
#include "ops/fuse/pending.h"
#include "ops/patch/routes/saved.h"
#include "ops/patch/routes/settings.h"
#include "ops/patch/stabilize/formula.h"

namespace gradops::ops::fuse {
namespace recording {

// They bound the time of planning, and the memory that a tape keeps from being freed.
constexpr size_t kMostNodes = 4096, kMostInputs = 256, kFewInputs = 12, kMostBytes = 32 << 20;

size_t count_saving_hooks() { return at::SavedTensorDefaultHooks::get_tls_state().stack.size(); }

bool is_float(at::ScalarType type) {
  return type == at::kFloat || type == at::kDouble || type == at::kBFloat16 || type == at::kHalf;
}

bool is_number(const Tensor& x) { return x.unsafeGetTensorImpl()->is_wrapped_number(); }

c10::Stream current_stream(c10::Device device) {
  return c10::impl::getDeviceGuardImpl(device.type())->getStream(device);
}

bool broadcast_into(c10::DimVector& sizes, c10::IntArrayRef other) {
  if (other.size() > sizes.size()) sizes.insert(sizes.begin(), other.size() - sizes.size(), 1);
  for (size_t d = 0; d < other.size(); ++d) {
    int64_t& size = sizes.rbegin()[d];
    if (size == 1) size = other.rbegin()[d];
    if (size != other.rbegin()[d] && other.rbegin()[d] != 1) return false;
  }
  return true;
}

// That of the result, or none if the kind does not take these operands. They promote to `promoted`.
std::optional<at::ScalarType> type_of(Translation::Kind kind, Arguments given, Arguments tensors,
                                      at::ScalarType promoted) {
  const auto all_are = [&](auto holds) {
    return std::ranges::all_of(tensors, [&](const IValue& x) { return holds(x.toTensor().scalar_type()); });
  };
  const auto if_so = [](bool holds, at::ScalarType type) { return holds ? std::optional(type) : std::nullopt; };
  const bool is_uniform = is_float(promoted) && all_are([=](auto type) { return type == promoted; });
  switch (kind) {
    case Translation::kPromoting:
      return if_so(all_are(is_float), promoted);
    case Translation::kWithMasks:
      return if_so(is_float(promoted), promoted);
    case Translation::kComparison:
      return if_so(is_uniform, at::kBool);
    case Translation::kLogic:
      return if_so(promoted == at::kBool && tensors.size() == given.size(), at::kBool);
    case Translation::kCast: {
      const at::ScalarType to = given[1].isNone() ? at::kLong : given[1].toScalarType();
      return if_so(is_float(to) || to == at::kBool, to);
    }
    case Translation::kSum:
    case Translation::kMean:
      return if_so(is_uniform && given.back().isNone(), promoted);
    default:
      return if_so(is_uniform, promoted);
  }
}

std::optional<graph::Sum> sum_of(Arguments given) {
  const Tensor& x = given[0].toTensor();
  const bool has_dims = given.size() > 2;
  uint64_t summed = 0;
  for (const IValue& listed : has_dims && !given[1].isNone() ? given[1].toListRef() : Arguments()) {
    const int64_t dim = listed.toInt();
    if (dim < -x.dim() || dim >= x.dim()) return std::nullopt;
    const uint64_t bit = uint64_t{1} << (dim < 0 ? -1 - dim : x.dim() - 1 - dim);
    if (std::exchange(summed, summed | bit) & bit) return std::nullopt;
  }
  if (x.dim() == 0 || !PendingTensor::of(x) || (!x.is_contiguous() && summed)) return std::nullopt;
  if (!summed) summed = (uint64_t{1} << x.dim()) - 1;
  return graph::Sum{summed, has_dims && given[2].toBool() ? 0 : summed};
}

// A hook would be called with no gradient, if the leaf shared a node with results that do not depend on it.
int history_of(const Tape& tape, const Tensor& x, const torch::autograd::Edge& edge) {
  if (!edge.is_valid() ||
      (!x.grad_fn() && torch::autograd::impl::hooks(x).empty() && !torch::autograd::impl::post_acc_grad_hooks(x)))
    return 0;
  size_t k = 0;
  while (k < tape.inputs.size() && tape.values[tape.inputs[k]].edge.function != edge.function) ++k;
  return k + 1;
}

}  // namespace recording

bool is_ordinary(const Tensor& x) {
  using enum c10::DispatchKey;
  constexpr c10::DispatchKeySet kUsual{CPU,         CUDA,        AutogradCPU, AutogradCUDA, ADInplaceOrView,
                                       AutocastCPU, AutocastCUDA};
  // A compiler's tensors may have these keys and no device.
  return x.defined() && !(x.key_set().raw_repr() & ~kUsual.raw_repr()) && x.device().type() != at::kMeta;
}

Surroundings::Surroundings()
    : keys(c10::impl::tls_local_dispatch_key_set()),
      autograd(c10::AutogradState::get_tls_state()),
      saving_hooks(recording::count_saving_hooks()),
      backward_pass(torch::autograd::get_current_graph_task_id()) {
  if (saving_hooks) hooks = at::SavedTensorDefaultHooks::get_tls_state();
}

bool Surroundings::are_present() const {
  const c10::impl::LocalDispatchKeySet now = c10::impl::tls_local_dispatch_key_set();
  return now.included_ == keys.included_ &&
         (now.excluded_ | c10::autocast_dispatch_keyset) == (keys.excluded_ | c10::autocast_dispatch_keyset) &&
         recording::count_saving_hooks() == saving_hooks &&
         torch::autograd::get_current_graph_task_id() == backward_pass;
}

bool Recorder::can_defer(Arguments arguments, c10::Device& device) {
  using namespace recording;
  if (is_settling_ || stabilize::is_observed || c10::impl::dispatch_mode_enabled() || is_within_transform() ||
      c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::Tracer) ||
      c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::Functionalize))
    return false;
  bool has_cpu_entries = false;
  for (const IValue& argument : arguments) {
    if (argument.isSymInt() || argument.isSymFloat() || argument.isSymBool() || argument.isComplexDouble())
      return false;
    if (!argument.isTensor()) continue;
    const Tensor& x = argument.toTensor();
    if (!is_ordinary(x) || x.is_complex()) return false;
    if (is_number(x)) continue;
    const PendingTensor* pending = PendingTensor::of(x);
    if ((!is_float(x.scalar_type()) && x.scalar_type() != at::kBool) || x.numel() == 0 || x.dim() >= 64 ||
        has_tangent(x) || (x.is_inference() && !c10::InferenceMode::is_enabled()) || (!pending && !has_memory(x)))
      return false;
    if (x.is_cuda() && device.is_cuda() && device != x.device()) return false;
    if (x.is_cuda()) device = x.device();
    has_cpu_entries |= x.is_cpu() && x.dim() > 0;
    if (!pending) continue;
    // A custom Function or requires_grad_() may have given it another history.
    const bool is_ours = pending->recorder.get() == this && std::cmp_less(pending->value, tape.values.size());
    if (!is_ours || x.requires_grad() != tape.values[pending->value].requires_grad ||
        x.grad_fn() != tape.values[pending->value].relay)
      is_ours ? settle("a tensor that got another history") : void(), pending->force();
  }
  if (device.is_cuda() && (has_cpu_entries || !backends::cuda::kBuilt)) return false;
  if (tape.nodes.size() > kMostNodes || tape.inputs.size() > kMostInputs ||
      (tape.inputs.size() > kFewInputs && tape.input_bytes > kMostBytes))
    settle("the length of the run");
  if (device.is_cuda()) {
    if (stream_ && *stream_ != current_stream(device)) settle("a change of the stream");
    stream_ = current_stream(device);
  }
  return true;
}

int Recorder::value_of(const Tensor& given) {
  if (const PendingTensor* pending = PendingTensor::of(given)) return pending->value;
  const uint32_t version = given.is_inference() ? 0 : given._version();
  for (const int k : tape.inputs) {
    const Value& known = tape.values[k];
    if (known.tensor.is_same(given) && known.requires_grad == given.requires_grad() && known.version == version)
      return k;
  }
  Value value;
  value.tensor = given, value.version = version;
  // Memory that cannot be resized may be NumPy's, which can write to it unseen.
  if (!given.storage().resizable()) {
    const c10::impl::ExcludeDispatchKeyGuard guard(kKey);
    const at::AutoGradMode grad_mode(true);
    value.tensor = copy_without_node(given), value.version = 0;
  }
  const stabilize::Record* record = stabilize::record_of(value.tensor);
  value.formula = record && record->has_function ? record->hash : 0;
  value.is_input = true, value.requires_grad = value.tensor.requires_grad(), value.type = given.scalar_type();
  value.is_double = value.type == at::kDouble;
  if (value.requires_grad) value.edge = torch::autograd::impl::gradient_edge(given);
  value.history = recording::history_of(tape, given, value.edge);
  value.shape = value.domain = tape.shape(given.sizes(), given.device());
  value.node = tape.add({.kind = Node::kInput, .constant = double(tape.values.size())});
  tape.inputs.push_back(tape.values.size()), tape.input_bytes += given.numel() * given.element_size();
  tape.values.push_back(std::move(value));
  return tape.values.size() - 1;
}

int Recorder::node_of(int k, bool is_differentiated) {
  Value& value = tape.values[k];
  ++value.uses;
  if (is_differentiated || !value.requires_grad) return value.node;
  return value.detached >= 0 ? value.detached : value.detached = tape.add({Node::kStopGradient, {value.node}});
}

Tensor Recorder::defer(const Translation& translation, const c10::OperatorHandle& op, pointwise::GraphOp::Pointer graph,
                       Arguments given) {
  using namespace recording;
  const std::lock_guard lock(mutex_);
  c10::Device device = at::kCPU;
  if (!can_defer(given, device)) return {};

  Value result;
  c10::SmallVector<IValue, 3> tensors;
  c10::DimVector sizes;
  bool has_fraction = false, is_contiguous = true, has_gradient = false;
  for (const IValue& x : given) {
    const bool is_operand = x.isTensor() && !is_number(x.toTensor());
    result.arguments.push_back(is_operand ? IValue() : x.isTensor() ? IValue(unwrap_number(x.toTensor())) : x);
    has_fraction |= result.arguments.back().isDouble();
    if (!is_operand) continue;
    if (!broadcast_into(sizes, x.toTensor().sizes())) return {};
    tensors.push_back(x), is_contiguous &= x.toTensor().is_contiguous(), has_gradient |= x.toTensor().requires_grad();
  }
  if (tensors.empty()) return {};
  at::ScalarType promoted = tensors.size() == 1 ? tensors[0].toTensor().scalar_type() : promote(tensors);
  if (promoted == at::kBool && has_fraction && translation.kind == Translation::kWithMasks)
    promoted = c10::get_default_dtype_as_scalartype();
  const bool is_sum = translation.kind == Translation::kSum || translation.kind == Translation::kMean;
  const std::optional<at::ScalarType> type = type_of(translation.kind, given, tensors, promoted);
  const std::optional<graph::Sum> sum = is_sum && type ? sum_of(given) : graph::Sum{};
  if (!type || !sum) return {};

  const bool has_grad_mode =
      at::GradMode::is_enabled() && !c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::AutogradFunctionality);
  result.requires_grad =
      has_grad_mode && has_gradient && *type != at::kBool && translation.kind != Translation::kDetach;
  c10::SmallVector<Value::Operand, 3> nodes;
  for (int k = 0; std::cmp_less(k, given.size()); ++k) {
    if (!given[k].isTensor() || !result.arguments[k].isNone()) continue;
    result.operands.push_back({k, value_of(given[k].toTensor())});
    nodes.push_back({k, node_of(result.operands.back().value, has_grad_mode)});
  }
  Step::tape = &tape;
  const int first = tape.nodes.size();
  std::optional<Step> step =
      translation.steps({given, result.arguments, nodes, promoted, patch::settings_in_force().is_exact});
  if (!step) return {};

  result.type = *type, result.sum = *sum, result.rank = sizes.size(), result.domain = tape.shape(sizes, device);
  result.is_blind = is_always_blind || !device.is_cpu() || takes_all_devices_for_gpus;
  result.is_double = promoted == at::kDouble || (promoted == at::kBool && *type == at::kDouble);
  if (translation.kind == Translation::kLogic) result.is_double = tape.values[result.operands[0].value].is_double;
  const int64_t terms = c10::multiply_integers(sizes);
  for (int64_t d = sizes.size(), bit = 0; is_sum && d-- > 0; ++bit) {
    if (sum->summed >> bit & 1) sizes[d] = 1;
    if (sum->dropped >> bit & 1) sizes.erase(sizes.begin() + d);
  }
  if (translation.kind == Translation::kMean)
    step = *step * Step::of_node(tape.run_time_number(double(c10::multiply_integers(sizes)) / terms));
  result.node = step->own_node(first);
  result.shape = is_sum ? tape.shape(sizes, device) : result.domain;
  result.op = op, result.graph = std::move(graph);

  if (translation.kind == Translation::kDetach)
    return add_result(std::move(result), sizes, tensors[0].toTensor().strides());
  if (is_sum || translation.is_contiguous || (is_contiguous && !std::ranges::count(sizes, 1)))
    return add_result(std::move(result), sizes, {});
  const Layout layout = Layout::elementwise({sizes.begin(), sizes.end()}, tensors);
  return add_result(std::move(result), sizes, C10_AS_INTARRAYREF_SLOW(layout.strides));
}

// With no strides, it is contiguous.
Tensor Recorder::add_result(Value value, c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  const Tensor x = at::detail::make_tensor<PendingTensor>(shared_from_this(), tape.values.size(), value.type,
                                                          tape.shapes[value.shape].device);
  strides.empty() ? x.unsafeGetTensorImpl()->set_sizes_contiguous(sizes)
                  : x.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
  value.pending = decltype(value.pending)(x.getIntrusivePtr());
  if (value.requires_grad) {
    torch::autograd::edge_list edges;
    edges.reserve(value.operands.size());
    for (const auto& [position, k] : value.operands) {
      Value& operand = tape.values[k];
      edges.push_back(operand.relay ? torch::autograd::Edge(operand.relay, 0) : operand.edge), ++operand.readers;
    }
    value.relay = make_node<Relay>(std::move(edges));
    torch::autograd::impl::set_gradient_edge(x, {value.relay, value.relay->add_input_metadata(x)});
  }
  tape.values.push_back(std::move(value));
  return x;
}

void Recorder::note_passed_on(const Tensor& x) {
  const std::lock_guard lock(mutex_);
  const PendingTensor* pending = PendingTensor::of(x);
  if (pending && pending->recorder.get() == this && std::cmp_less(pending->value, tape.values.size()))
    tape.values[pending->value].is_passed_on = true;
}

void Recorder::prepare_write(const Tensor& x, std::string_view cause) {
  const std::lock_guard lock(mutex_);
  const auto shares = [&](int k) { return tape.values[k].tensor.storage().is_alias_of(x.storage()); };
  must_not_fuse_ = surroundings.saving_hooks > 0;  // what a hook has packed cannot be replaced with a copy
  if (PendingTensor::of(x) || std::ranges::any_of(tape.inputs, shares)) settle(cause);
  must_not_fuse_ = false;
  patch::copy_before_write(x);
}

void Recorder::settle(std::string_view cause) {
  const std::lock_guard lock(mutex_);
  if (is_empty() || is_settling_) return;
  const c10::impl::ForceDispatchKeyGuard keys(surroundings.keys.included_.remove(kKey),
                                              surroundings.keys.excluded_ | c10::autocast_dispatch_keyset);
  const c10::AutogradState autograd = c10::AutogradState::get_tls_state();
  std::optional<at::impl::SavedTensorDefaultHooksTLS> hooks;
  if (recording::count_saving_hooks() != surroundings.saving_hooks)
    hooks = at::SavedTensorDefaultHooks::get_tls_state();
  const auto restore = c10::make_scope_exit([&] {
    c10::AutogradState::set_tls_state(autograd);
    if (hooks) at::SavedTensorDefaultHooks::set_tls_state(*hooks);
    tape.clear(), stream_.reset(), is_settling_ = false;
  });
  is_settling_ = true;
  c10::AutogradState::set_tls_state(surroundings.autograd);
  if (hooks)
    at::SavedTensorDefaultHooks::set_tls_state(surroundings.hooks.value_or(at::impl::SavedTensorDefaultHooksTLS()));
  const patch::PatchedByDefault patched;

  // The program has ordered its streams for calls that ran at once.
  const std::optional<c10::Stream> waiting =
      stream_ ? std::optional(recording::current_stream(stream_->device())) : std::nullopt;
  const c10::OptionalStreamGuard guard(waiting != stream_ ? stream_ : std::nullopt);
  execute(*this, cause, must_not_fuse_);
  if (waiting == stream_) return;
  c10::Event done(stream_->device_type());
  done.record(*stream_), done.block(*waiting);
}

}  // namespace gradops::ops::fuse
