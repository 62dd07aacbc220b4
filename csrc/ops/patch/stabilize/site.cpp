#include "ops/patch/stabilize/site.h"

#include <ATen/ops/scalar_tensor.h>

#include "ops/autograd/modes.h"
#include "ops/core/registration.h"
#include "ops/core/types.h"
#include "ops/rows/along.h"

namespace gradops::ops::stabilize {
namespace {

// A running sum would otherwise hold all its terms, and a loop all its states.
constexpr int kMostCalls = 32, kMostDepth = 32;

std::optional<c10::OperatorHandle> constant_op;

// NaN unless x is a Python number, or with `takes_tensors` any that has no derivative. Only an op sees through the
// wrappers of torch.func, which calls its autograd kernel once for each of them.
double constant_in(const Tensor& x, bool takes_tensors) {
  if (x.requires_grad() || has_tangent(x) || x.is_complex() || !x.is_cpu() || !forms_of(x).empty()) return math::kNan;
  if (!is_within_transform()) {
    if (x.unsafeGetTensorImpl()->is_wrapped_number()) return unwrap_number(x).toDouble();
    return takes_tensors && !x.key_set().has(c10::DispatchKey::Python) && !at::isBatchedTensor(x) ? x.item<double>()
                                                                                                  : math::kNan;
  }
  const at::AutoDispatchBelowADInplaceOrView guard;
  Stack stack{x, takes_tensors};
  constant_op->callBoxed(stack);
  return stack[0].toDouble();
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  using enum c10::DispatchKey;
  constant_op = declare(library, "_constant_in(Tensor x, bool takes_tensors) -> float");
  for (const c10::DispatchKey key : {CompositeExplicitAutograd, Autograd, FuncTorchBatched}) {
    library.impl("_constant_in", boxed(key, [key](c10::DispatchKeySet, Stack& stack) {
                   const bool takes_tensors = torch::jit::pop(stack).toBool();
                   const Tensor x = std::move(stack.back()).toTensor();
                   const auto* batched = key == FuncTorchBatched ? at::functorch::maybeGetBatchedImpl(x) : nullptr;
                   const c10::impl::ExcludeDispatchKeyGuard below_vmap(
                       key == FuncTorchBatched ? c10::DispatchKeySet(key) : c10::DispatchKeySet());
                   stack.back() = batched || !x.defined() || x.dim() > 0 ? math::kNan : constant_in(x, takes_tensors);
                 }));
  }
}

IValue argument_named(const c10::OperatorHandle& op, Arguments arguments, std::string_view name) {
  const std::optional<int> index = op.schema().argumentIndexWithName(name);
  return index ? arguments[*index] : IValue();
}

std::optional<double> Site::number(size_t k) const {
  double found = math::kNan;
  if (arguments[k].isDouble() || arguments[k].isInt()) found = arguments[k].toScalar().toDouble();
  if (arguments[k].isTensor() && tensor(k).dim() == 0 && !tensor(k).key_set().has(c10::DispatchKey::Python)) {
    const bool has_larger = k < 2 && arguments.size() > 1 && arguments[1 - k].isTensor() && tensor(1 - k).dim() > 0;
    found = constant_in(tensor(k), /*takes_tensors=*/has_larger && (is_ordinary || is_within_transform()));
  }
  return std::isfinite(found) ? std::optional(found) : std::nullopt;
}

// An alias with the same history has no forms of its own, and cannot close a cycle if x is overwritten.
std::shared_ptr<const Input> Site::hold(const Tensor& x) {
  for (const auto& [key, input] : held_) {
    if (key == x.unsafeGetTensorImpl()) return input;
  }
  const bool is_aliased = is_ordinary && !has_tangent(x);
  if (!is_aliased) depth = std::max(depth, depth_of(x) + 1);
  Input input{is_aliased ? with_history_of(x, x.tensor_data()) : x, x._version(), is_aliased};
  if (keeps_calls_) input.identity = identity_of(x);
  return held_.emplace_back(x.unsafeGetTensorImpl(), std::make_shared<Input>(std::move(input))).second;
}

Lazy Site::input(size_t k, bool copies) {
  return [input = hold(tensor(k)), copies](const Evaluation& at) { return at(*input, copies); };
}

std::shared_ptr<const Provenance> Site::provenance_from(Parts parts, size_t output, bool holds_inputs) {
  if (outputs.size() <= output) outputs.resize(output + 1);
  if (!outputs[output].mark) outputs[output].mark = std::make_shared<Mark>();
  const auto provenance = std::make_shared<Provenance>(Provenance{.mark = outputs[output].mark, .output = output});
  if (keeps_calls_) provenance->op = op, provenance->arguments = arguments.vec();
  for (size_t k = 0; k < arguments.size() && holds_inputs; ++k) {
    const auto part = std::ranges::find(parts, k, &Part::position);
    if (part != parts.end()) {
      provenance->links.push_back({k, part->form.provenance});
      provenance->size += part->form.provenance->size;
      depth = std::max(depth, depth_of(tensor(k)));
    } else if (arguments[k].isTensor() && tensor(k).defined() && !number(k)) {
      provenance->links.push_back({k, {}, hold(tensor(k))});
    } else {
      for (const IValue& index : arguments[k].isList() ? arguments[k].toListRef() : Arguments()) {
        if (index.isTensor() && index.toTensor().defined())  // only its version counts, so it has no position
          provenance->links.push_back({arguments.size(), {}, hold(index.toTensor())});
      }
      continue;
    }
    if (keeps_calls_) provenance->arguments[k] = IValue();
  }
  return provenance;
}

void Site::give(Form form, Parts parts, size_t output) {
  form.provenance = provenance_from(parts, output, /*holds_inputs=*/form.kind != Kind::kStableLog);
  if (form.provenance->size <= kMostCalls && depth <= kMostDepth) outputs[output].forms.push_back(std::move(form));
}

bool Site::complete(Name name, Lazy value, Parts parts) {
  if (completion) return false;
  const std::shared_ptr<const Provenance> provenance = provenance_from(parts, 0, true);
  if (provenance->is_intact()) completion = Completion{name, std::move(value), provenance};
  return completion.has_value();
}

void Steps::add(std::initializer_list<const char*> overloads, Step step) {
  for (const char* overload : overloads) of_overload[overload].all.push_back(step);
}

void Steps::add_source(std::initializer_list<const char*> overloads, Step step) {
  add(overloads, step);
  for (const char* overload : overloads) of_overload[overload].has_source = true;
}

std::optional<double> exponent_of(const Site& site) {
  return site.arguments.size() > 1 ? site.number(1) : site.steps.exponent;
}

Reduction::Reduction(const Site& site)
    : dims(rows::read_dims("", site.find("dim"), site.tensor(0).dim())),
      keepdim(site.find("keepdim") == true),
      sizes(site.tensor(0).sym_sizes()),
      kept_sizes(sizes) {
  for (const int64_t dim : dims) {
    const c10::SymInt size = std::exchange(kept_sizes.end()[dim], 1);
    if (site.steps.is_mean) divisor *= size;
  }
}

E Reduction::operator()(const char* name, const E& x, bool keeps_dimensions) const {
  const bool is_mean = divisor.maybe_as_int() != 1;  // whose sum might overflow a half type
  return E(rows::op_named(name).call(
      {is_mean ? rows::to_opmath(x.tensor()).tensor() : x.tensor(), c10::IntArrayRef(dims), keeps_dimensions})[0]);
}

// Asking for a symbolic size would bind a compiled graph to it.
E Reduction::power_of_divisor(double p, const E& like) const {
  if (const auto known = divisor.maybe_as_int()) return std::pow(*known, p);
  return E(at::scalar_tensor(divisor, like.tensor().options().dtype(at::kDouble)).pow(p).to(like.tensor().dtype()));
}

E Reduction::log_of_divisor(const E& like) const {
  if (const auto known = divisor.maybe_as_int()) return std::log(*known);
  return E(at::scalar_tensor(divisor, like.tensor().options().dtype(at::kDouble)).log().to(like.tensor().dtype()));
}

}  // namespace gradops::ops::stabilize
