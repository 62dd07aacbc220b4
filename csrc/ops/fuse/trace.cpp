#include "ops/fuse/trace.h"

#include <ATen/ops/zeros.h>
#include <c10/util/ScopeExit.h>

#include "ops/core/types.h"
#include "ops/fuse/entry.h"
#include "ops/fuse/recorder.h"
#include "ops/fuse/runs.h"
#include "ops/pointwise/cache.h"
#include "ops/pointwise/lists.h"
#include "ops/singular/poles.h"

namespace gradops::ops::fuse {
namespace tracing {

class Placeholder final : public c10::TensorImpl {
 public:
  Placeholder(uint64_t trace, int value, at::ScalarType type, c10::Device device, const Layout& layout)
      : TensorImpl(c10::DispatchKeySet(c10::computeDispatchKey(type, at::kStrided, device)),
                   c10::scalarTypeToTypeMeta(type), device),
        trace(trace),
        value(value) {
    set_sizes_and_strides(layout.sizes, layout.strides);
    release_storage_and_set_meta_custom_data_ptr_error_msg_(
        "gradops.scan and gradops.find_root call their function once, with tensors that have no entries. Those cannot "
        "be read, go through NumPy or torch.func, or be used after that call");
  }

  static const Placeholder* of(const IValue& x) {
    const c10::TensorImpl* impl = x.isTensor() ? x.toTensor().unsafeGetTensorImpl() : nullptr;
    return impl && is_a<Placeholder>(*impl) ? static_cast<const Placeholder*>(impl) : nullptr;
  }

  // For `.data`.
  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(const c10::VariableVersion&, bool) const override {
    if (!Trace::current) storage();  // which raises
    const Tensor self(
        c10::intrusive_ptr<TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(const_cast<Placeholder*>(this)));
    return Trace::current->alias(self, /*stops_gradient=*/true).getIntrusivePtr();
  }
  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(c10::VariableVersion&& version,
                                                         bool may_change) const override {
    return shallow_copy_and_detach(version, may_change);
  }

  const uint64_t trace;
  const int value;
};

bool has_placeholder(const IValue& x) {
  return Placeholder::of(x) || (x.isList() && std::ranges::any_of(x.toListRef(), has_placeholder));
}

// They come before kKey or within Python, and must not see a placeholder.
constexpr c10::DispatchKeySet kEarlierKeys{c10::DispatchKey::PreDispatch, c10::DispatchKey::PythonDispatcher,
                                           c10::DispatchKey::Tracer};

// More lenient than torch, since all nodes compute in floats.
std::optional<at::ScalarType> type_of(Translation::Kind kind, Arguments given, at::ScalarType promoted) {
  const at::ScalarType type = kind == Translation::kComparison ? at::kBool
                              : kind == Translation::kCast ? given[1].toOptional<at::ScalarType>().value_or(promoted)
                                                           : promoted;
  const bool may_be_bool =
      kind == Translation::kComparison || kind == Translation::kCast || kind == Translation::kDetach;
  const bool fits = kind == Translation::kLogic
                        ? type == at::kBool
                        : kind < Translation::kSum && (at::isFloatingType(type) || (may_be_bool && type == at::kBool));
  return fits ? std::optional(type) : std::nullopt;
}

Tensor zeros_like_it(const Tensor& x) { return at::zeros({}, x.options()).expand_symint(x.sym_sizes()); }

// The outputs name values.
pointwise::Words key_of(const Tape& tape, const std::vector<graph::Output>& outputs) {
  pointwise::Words key{tape.nodes.size(), tape.values.size(), tape.numbers.size()};
  for (const Node& node : tape.nodes) {
    key.append({node.arguments.size() << 8 | node.kind, uintptr_t(node.rule), std::bit_cast<uint64_t>(node.constant)});
    key.append(node.arguments.begin(), node.arguments.end());
  }
  for (const Value& value : tape.values) key.push_back(uint64_t(value.node) << 8 | uint8_t(value.type));
  for (const double number : tape.numbers) key.push_back(std::isnormal(number));  // all that a formula may ask of one
  for (const graph::Output& output : outputs) key.push_back(uint64_t(output.node) << 8 | uint8_t(*output.type));
  return key;
}

}  // namespace tracing

c10::SymDimVector broadcast(const char* title, c10::SymIntArrayRef a, c10::SymIntArrayRef b) {
  c10::SymDimVector sizes(a.size() > b.size() ? a : b);
  for (size_t d = 0; d < std::min(a.size(), b.size()); ++d) {
    const c10::SymInt &x = a.rbegin()[d], &y = b.rbegin()[d];
    if (!equal(x, 1) && !equal(y, 1)) {
      TORCH_SYM_CHECK(x.sym_eq(y), title, ": the shapes ", a, " and ", b, " do not broadcast");
    }
    sizes.rbegin()[d] = equal(x, 1) ? y : x;
  }
  return sizes;
}

Trace::Trace()
    : outer_(std::exchange(current, this)),
      outer_keys_(c10::impl::tls_local_dispatch_key_set()),
      keys_((outer_keys_.included_ - tracing::kEarlierKeys).add(kKey), outer_keys_.excluded_.remove(kKey)),
      autograd_(c10::AutogradState::get_tls_state()) {
  let_script_record(false);
}

Trace::~Trace() { current = outer_, let_script_record(true); }

void Trace::let_script_record(bool is_on) const {
  if (script_ && !c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::Tracer))
    torch::jit::tracer::setTracingState(is_on ? script_ : nullptr);
}

Trace::Outside::Outside(const Trace& trace)
    : inner_(std::exchange(current, trace.outer_)),
      keys_(c10::impl::tls_local_dispatch_key_set().included_.remove(kKey) |
                (trace.outer_keys_.included_ & tracing::kEarlierKeys.add(kKey)),
            c10::impl::tls_local_dispatch_key_set().excluded_ |
                (trace.outer_keys_.excluded_ & c10::DispatchKeySet(kKey))) {
  trace.let_script_record(true);
}

void Trace::begin(const char* title) {
  static std::atomic<uint64_t> last_serial = 0;
  title_ = title, serial_ = ++last_serial, added_ = 0, tape_.clear(), differentiable_.clear();
}

int Trace::add_value(Value value, at::ScalarType type) {
  value.type = type, value.is_double = type == at::kDouble, value.requires_grad = at::isFloatingType(type),
  value.is_blind = true;
  if (value.is_input) {
    value.node = tape_.add({.kind = Node::kInput, .constant = double(tape_.values.size())});
    tape_.inputs.push_back(tape_.values.size());
  }
  tape_.values.push_back(std::move(value));
  return tape_.values.size() - 1;
}

Tensor Trace::placeholder(int value, c10::SymIntArrayRef sizes, c10::Device device, bool requires_grad) {
  const at::ScalarType type = tape_.values[value].type;
  const Tensor x = at::detail::make_tensor<tracing::Placeholder>(
      serial_, value, type, device, Layout::dense(c10::SymDimVector(sizes), contiguous_order(sizes.size())));
  if (requires_grad && autograd_.get_grad_mode() && at::isFloatingType(type) && !x.is_inference())
    differentiable_.push_back(x.set_requires_grad(true));
  return x;
}

Tensor Trace::add_input(const Tensor& like, c10::SymIntArrayRef sizes, at::ScalarType type) {
  ++added_;
  return placeholder(add_value({{.is_input = true}}, type), sizes, like.device(), /*requires_grad=*/true);
}

int Trace::value_of(const Tensor& x) {
  if (const tracing::Placeholder* own = tracing::Placeholder::of(x)) {
    TORCH_CHECK(own->trace == serial_, title_,
                ": the function uses a tensor from the function of another loop, or from an earlier call. Loops cannot "
                "be nested");
    return own->value;
  }
  const auto found = std::ranges::find_if(tape_.inputs, [&](int k) { return tape_.values[k].tensor.is_same(x); });
  return found != tape_.inputs.end() ? *found : add_value({{.is_input = true}, x}, x.scalar_type());
}

Tensor Trace::alias(const Tensor& x, bool stops_gradient) {
  int value = value_of(x);
  if (stops_gradient)
    value = add_value({{.node = tape_.add({Node::kStopGradient, {tape_.values[value].node}})}}, x.scalar_type());
  return placeholder(value, x.sym_sizes(), x.device(), x.requires_grad() && !stops_gradient);
}

Tensor Trace::record(const Translation& translation, Arguments given, bool gives_floats) {
  c10::SmallVector<IValue, 3> arguments, tensors;
  c10::SmallVector<Value::Operand, 3> nodes;
  c10::SymDimVector sizes;
  c10::Device device = at::kCPU;
  bool has_fraction = gives_floats, has_gradient = false;
  for (const IValue& x : given) {
    if (x.isComplexDouble() || (x.isTensor() && x.toTensor().is_complex())) return {};
    const bool is_operand =
        x.isTensor() && x.toTensor().defined() && !x.toTensor().unsafeGetTensorImpl()->is_wrapped_number();
    arguments.push_back(is_operand                               ? IValue()
                        : x.isTensor() && x.toTensor().defined() ? IValue(unwrap_number(x.toTensor()))
                                                                 : x);
    has_fraction |= arguments.back().isDouble();
    if (!is_operand) continue;
    const Tensor& tensor = tensors.emplace_back(x).toTensor();
    const int value = value_of(tensor);
    nodes.push_back({int(arguments.size() - 1), tape_.values[value].node});
    sizes = broadcast(title_, sizes, tensor.sym_sizes());
    has_gradient |= tensor.requires_grad();
    if (!tensor.is_cpu()) device = tensor.device();
  }
  at::ScalarType promoted = promote(tensors);
  if (has_fraction && at::isIntegralType(promoted, /*includeBool=*/true) &&
      translation.kind != Translation::kComparison)
    promoted = c10::get_default_dtype_as_scalartype();
  const std::optional<at::ScalarType> type = tracing::type_of(translation.kind, given, promoted);
  Step::tape = &tape_;
  const int first = tape_.nodes.size();
  const std::optional<Step> step =
      type ? translation.steps({given, arguments, nodes, promoted, /*is_exact=*/false}) : std::nullopt;
  if (!step) return {};
  // No check can watch the steps, so a slope that would need one comes from the output, as in torch.
  for (Node& node : std::span(tape_.nodes).subspan(first)) {
    if (node.rule && node.rule->from_output && singular::from_output_of(pointwise::rule_op(*node.rule)))
      node.rule = node.rule->from_output;
  }
  return placeholder(add_value({{.node = step->own_node(first)}}, *type), sizes, device,
                     has_gradient && translation.kind != Translation::kDetach);
}

void Trace::refuse(const c10::OperatorHandle& op, const char* reason) const {
  const std::string& name = (outermost_ ? *outermost_ : op).operator_name().name;
  TORCH_CHECK_NOT_IMPLEMENTED(false, title_, ": the function calls ",
                              name.starts_with("aten::") ? name.substr(6) : name, ", which ", reason);
}

void Trace::run_outside(const c10::OperatorHandle& op, Stack& stack) const {
  const Outside outside(*this);
  op.callBoxed(stack);
}

void Trace::intercept(const c10::OperatorHandle& op, Stack& stack) {
  using namespace tracing;
  const Entry& entry = entry_of(op);
  if (entry.name.starts_with("_trace") && run_marker(*this, op, stack)) return;
  const size_t count = op.schema().arguments().size();
  const Arguments given = torch::jit::last(stack, count);
  const auto decompose = [&] {
    const auto restore = c10::make_scope_exit([this, before = outermost_] { outermost_ = before; });
    outermost_ = outermost_ ? outermost_ : &op;
    op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, stack);
  };
  if (op.hasTag(at::Tag::nondeterministic_seeded)) {
    if (entry.is_spelling) return decompose();  // dropout, which may be off
    refuse(op, "draws random numbers. Draw them for all steps beforehand, and pass them in");
  }
  if (op.schema().is_mutable() && entry.name != "detach_")
    refuse(op, "writes to a tensor. Compute a new one instead, as in `v = v + x`");
  if (std::ranges::none_of(given, has_placeholder)) return run_outside(op, stack);

  const c10::AutogradState now = c10::AutogradState::get_tls_state();
  TORCH_CHECK_NOT_IMPLEMENTED(
      now.get_grad_mode() >= autograd_.get_grad_mode() && now.get_fw_grad_mode() >= autograd_.get_fw_grad_mode(),
      title_,
      ": the function uses an autograd.Function, backward= or no_grad(), which a loop cannot follow. Use detach(), "
      "or gradops.fuse with slope=");
  Tensor result;
  if (entry.is_graph) {
    const pointwise::GraphOp::Pointer graph = pointwise::GraphOp::of_text(given[2].toStringView());
    if (const std::optional<Translation> own = translation_of(*graph))
      result = record(*own, pointwise::operands_among(*graph, given));
  } else if (entry.name == "alias" || entry.name == "_fw_primal" || entry.name == "clone") {
    result = alias(given[0].toTensor(), /*stops_gradient=*/false);
  } else if (entry.name == "expand") {
    const Tensor& x = given[0].toTensor();
    const Tensor whole = (Outside(*this), zeros_like_it(x).expand_symint(given[1].toSymIntVector()));
    value_of(whole);  // so that the loop has its shape
    result = placeholder(value_of(x), whole.sym_sizes(), x.device(), x.requires_grad());
  } else if (entry.reads_only_shapes && std::ranges::none_of(given.slice(1), has_placeholder)) {
    const Tensor x = given[0].toTensor();
    stack[stack.size() - count] = (Outside(*this), zeros_like_it(x));
    return run_outside(op, stack);
  } else if (entry.translation) {
    result = record(*entry.translation, given, /*gives_floats=*/entry.name == "div");
  }
  if (result.defined()) {
    torch::jit::drop(stack, count);
    entry.is_graph ? stack.emplace_back(c10::List<Tensor>{std::move(result)}) : stack.emplace_back(std::move(result));
    return;
  }
  const bool is_elementwise = entry.translation && entry.translation->kind < Translation::kSum;
  if (!is_elementwise && op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd)) return decompose();
  if (is_elementwise)
    refuse(op,
           "a loop cannot run with these types or options. It has no arithmetic on integers, so convert those with "
           "float()");
  if (entry.name == "_local_scalar_dense")
    refuse(op, "needs the entries of a tensor, as `if` and print() do. Use torch.where");
  if (entry.name == "_is_all_true")
    refuse(op, "needs the entries of a tensor. Give a distribution validate_args=False");
  refuse(op, "is not among the elementwise ops that a loop can run. Apply it before or after the loop");
}

Trace::Result Trace::finish(c10::ArrayRef<Tensor> tensors, c10::ArrayRef<at::ScalarType> types) {
  for (const Tensor& x : differentiable_) {
    TORCH_CHECK_NOT_IMPLEMENTED(torch::autograd::impl::hooks(x).empty(), title_,
                                ": the function registers a hook, but a loop has no gradient of its own for each step");
  }
  std::vector<int> values;
  for (const Tensor& x : tensors) values.push_back(value_of(x));
  Result result;
  for (const int k : c10::ArrayRef(tape_.inputs).slice(added_)) result.captured.push_back(tape_.values[k].tensor);
  result.captured.insert(result.captured.end(), tape_.numbers.begin(), tape_.numbers.end());
  std::vector<graph::Output> outputs;
  for (const int k : values)
    outputs.push_back({k, outputs.size() < types.size() ? types[outputs.size()] : tape_.values[k].type});
  thread_local pointwise::CacheByWords<pointwise::GraphOp> graphs;
  result.graph = graphs.find(tracing::key_of(tape_, outputs), [&] {
    std::vector<bool> is_number(tape_.inputs.size());
    is_number.resize(is_number.size() + tape_.numbers.size(), true);
    graph::Builder builder(std::move(is_number));
    const graph::Symbols symbols = symbols_of_values(tape_);
    for (graph::Output& output : outputs) output.node = symbols[output.node].node();
    return pointwise::GraphOp::of(builder.finish(std::move(outputs)));
  });
  return result;
}

}  // namespace gradops::ops::fuse
