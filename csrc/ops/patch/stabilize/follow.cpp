#include "ops/patch/stabilize/follow.h"

#include <ATen/OpMathType.h>

#include "ops/autograd/modes.h"
#include "ops/core/registration.h"
#include "ops/core/types.h"

namespace gradops::ops::stabilize {
namespace {

class Busy {
 public:
  Busy() : before_(std::exchange(is_busy, true)) {}
  ~Busy() { is_busy = before_; }

 private:
  bool before_;
};

thread_local std::shared_ptr<Observed> last_observed;
thread_local std::shared_ptr<const Completion> selected;

// An inference tensor has no version, so nothing would show that it was overwritten.
bool can_follow(const Followed& call) {
  bool has_float = false;
  for (const IValue& argument : call.arguments) {
    if (!argument.isTensor()) continue;
    const Tensor& x = argument.toTensor();
    if (x.is_inference() || equal(x.sym_numel(), 0)) return false;
    if (!has_float && !x.is_floating_point() && x.scalar_type() != at::kBool && x.dim() > 0) return false;
    has_float |= x.is_floating_point() && !x.unsafeGetTensorImpl()->is_wrapped_number();
  }
  const IValue type = argument_named(call.op, call.arguments, "dtype");
  return has_float && (type.isNone() || at::isFloatingType(type.toScalarType()));
}

// A half type is rounded once, unless the formula is a single op.
Tensor stable_value(const Completion& completion, at::ScalarType type,
                    decltype(Evaluation::replacement) replacement = {}) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const Evaluation at{completion.provenance->size > 3 ? at::toOpMathType(type) : type, std::move(replacement)};
  return completion.value(at).tensor().to(type);
}

// With the type and the strides that the call as written gives, and no view.
Tensor rewritten(const Site& site) {
  const bool is_binary = site.arguments.size() > 1 && site.arguments[1].isTensor();
  const bool has_number = is_binary && (site.number(0) || site.number(1));
  const Tensor x = stable_value(*site.completion, is_binary && !has_number
                                                      ? promote(site.arguments.slice(0, 2))
                                                      : site.tensor(has_number && site.number(0)).scalar_type());
  const c10::SymDimVector sizes(x.sym_sizes());
  const bool is_entrywise = x.dim() > 0 && !site.steps.is_matrix_product;
  const Layout layout = is_entrywise ? Layout::elementwise(sizes, site.arguments.slice(0, 1 + is_binary))
                                     : Layout::dense(sizes, contiguous_order(x.dim()));
  const bool is_new = !x.is_view() && x.use_count() == 1;
  if (is_new && std::ranges::equal(x.sym_strides(), layout.strides, equal)) return x;
  return x.new_empty_strided_symint(layout.sizes, layout.strides).copy_(x);
}

std::vector<std::shared_ptr<Mark>> intermediates_of(const Provenance& whole) {
  std::vector<std::shared_ptr<Mark>> marks;
  whole.visit([&](const Provenance& provenance) {
    if (&provenance != &whole) marks.push_back(provenance.mark);
  });
  return marks;
}

Tensors rewrite(const Site& site) {
  const Tensor result = rewritten(site);
  const Name& name = site.completion->name;
  if (site.is_ordinary) guard_against_asking(result, intermediates_of(*site.completion->provenance), name.formula);
  note_rewrite(name.formula, name.cure);
  return {result};
}

void observe(const Completion& completion, bool was_rewritten) {
  bool can_replay = true;  // not if a part of it was made before the audit began
  completion.provenance->visit([&](const Provenance& provenance) { can_replay &= provenance.op.has_value(); });
  if (!can_replay && !was_rewritten) return;
  last_observed = std::make_shared<Observed>(Observed{
      completion.name.formula, completion.name.cure, was_rewritten, {}, std::make_shared<Completion>(completion)});
  for (const auto& mark : intermediates_of(*completion.provenance))
    last_observed->nodes.push_back(mark->number_of_node);
}

// One for each identity.
std::vector<const Input*> inputs_of(const Completion& completion) {
  std::vector<const Input*> inputs;
  completion.provenance->visit([&](const Provenance& provenance) {
    for (const Provenance::Link& link : provenance.links) {
      if (link.input && std::ranges::find(inputs, link.input->identity, &Input::identity) == inputs.end())
        inputs.push_back(link.input.get());
    }
  });
  return inputs;
}

std::shared_ptr<const Completion> take_selected() {
  TORCH_CHECK(selected, "gradops.audit: no formula is selected");
  return std::exchange(selected, nullptr);
}

Stack formula_inputs(const Stack&) {
  const auto completion = take_selected();
  std::vector<Tensor> tensors;
  for (const Input* input : inputs_of(*completion)) tensors.push_back(input->held);
  return {tensors};
}

// The formula as written, and in its stable form.
Stack replay_formula(const Stack& arguments) {
  const auto completion = take_selected();
  const std::vector<const Input*> inputs = inputs_of(*completion);
  const std::vector<Tensor> leaves = arguments[0].toTensorVector();
  const auto replacement = [&](const Input& input) {
    return leaves.at(std::ranges::find(inputs, input.identity, &Input::identity) - inputs.begin());
  };
  const Busy busy;
  const Tensor written = completion->provenance->replay({at::kFloat, replacement});
  return {written, stable_value(*completion, written.scalar_type(), replacement)};
}

}  // namespace

const Steps& all_steps() {
  static const Steps* all = [] {
    auto* steps = new Steps;
    // A quotient that is complete must be found before it is taken for any other positive result.
    for (const auto add : {add_sources, add_moves, add_affine_steps, add_quotient_steps, add_log_space_steps,
                           add_square_steps, add_geometry_steps})
      add(*steps);
    auto& of = steps->of_overload;
    of["square"].exponent = 2, of["sqrt"].exponent = 0.5, of["rsqrt"].exponent = -0.5, of["reciprocal"].exponent = -1;
    of["mean"].is_mean = of["mean.dim"].is_mean = of["mm"].is_matrix_product = of["bmm"].is_matrix_product = true;
    return steps;
  }();
  return *all;
}

[[gnu::hot]] Tensors follow(const Followed& call) {
  if (!can_follow(call)) return {};
  const Busy busy;
  Site site(call.op, call.steps, call.arguments, call.is_ordinary, /*keeps_calls=*/is_observed && !call.rewrites);
  Tensors outputs;
  try {
    for (const Step step : call.steps.all) step(site);
    if (site.completion && call.rewrites) outputs = rewrite(site);
  } catch (const c10::Error&) {
    call.as_written();  // raises torch's own error if the arguments are bad
    throw;
  }
  if (site.outputs.empty() && !site.multiple) return {};
  if (outputs.empty()) outputs = call.as_written();
  if (outputs[0].is_inference()) return outputs;
  if (site.multiple) remember_multiple(outputs[0], std::move(*site.multiple));
  if (site.completion && is_observed) observe(*site.completion, call.rewrites);
  for (size_t k = 0; k < site.outputs.size(); ++k) {
    auto& [mark, forms] = site.outputs[k];
    if (!forms.empty()) remember(outputs[k], mark, std::move(forms), site.depth, site.is_ordinary);
  }
  return outputs;
}

void Observed::select() const { selected = was_rewritten ? nullptr : completion; }

void begin_observing() { is_observed = true, last_observed = nullptr; }

std::shared_ptr<Observed> end_observing() {
  is_observed = false;
  return std::exchange(last_observed, nullptr);
}

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  define_composite(library, "_formula_inputs() -> Tensor[]", formula_inputs);
  define_composite(library, "_replay_formula(Tensor[] inputs) -> (Tensor, Tensor)", replay_formula);
}

}  // namespace gradops::ops::stabilize
