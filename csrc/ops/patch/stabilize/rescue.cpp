#include "ops/patch/stabilize/rescue.h"

#include <ATen/OpMathType.h>
#include <torch/csrc/autograd/graph_task.h>

#include "ops/autograd/modes.h"
#include "ops/patch/stabilize/readings.h"
#include "ops/patch/stabilize/symptoms.h"
#include "ops/pointwise/graph_op.h"
#include "ops/singular/watch.h"

namespace gradops::ops::stabilize {
namespace rescuing {

using heads::where, heads::is_less, heads::equals, heads::as_is;
using torch::autograd::variable_list;

// Whether the running backward pass shows the gradient behind an edge to anyone, or lets anyone change it.
bool is_asked_for(const Edge& edge, bool has_audits_hooks) {
  torch::autograd::Node& node = *edge.function;
  if (!node.tensor_pre_hooks().empty() || node.retains_grad_hooks().contains(edge.input_nr)) return true;
  const auto is_foreign = [](const auto& hook) { return !dynamic_cast<const singular::OwnHook*>(hook.get()); };
  if (!has_audits_hooks && (!node.pre_hooks().empty() || std::ranges::any_of(node.post_hooks(), is_foreign)))
    return true;
  const auto* plan = torch::autograd::get_current_graph_task_exec_info();
  const auto found = plan ? plan->find(&node) : decltype(plan->end()){};
  return plan && found != plan->end() && found->second.captures_ &&
         std::ranges::any_of(*found->second.captures_,
                             [&](const auto& x) { return std::cmp_equal(x.input_idx_, edge.input_nr); });
}

// On the node that chooses between the two results. If an intermediate's gradient is asked for, all of the gradient
// takes the path as written.
class Detour final : public singular::OwnHook {
 public:
  Detour(std::vector<Edge> intermediates, size_t written)
      : intermediates_(std::move(intermediates)), written_(written) {}

  variable_list operator()(const variable_list& outputs, const variable_list& inputs) override {
    if (std::ranges::none_of(intermediates_, [&](const Edge& x) { return is_asked_for(x, was_observed_); }))
      return outputs;
    variable_list results(outputs.size());
    results[written_] = inputs[0];
    return results;
  }

 private:
  const std::vector<Edge> intermediates_;
  const size_t written_;
  const bool was_observed_ = is_observed;
};

void find_inputs(const Term& term, bool is_detached, std::set<const Operand*>& inputs, bool& is_whole) {
  if (term->is_held && !is_detached) inputs.insert(term->operand);
  if (term->is_held) return;
  is_whole &= !term.is(heads::tensor);
  for (const Term& x : term->arguments) find_inputs(x, is_detached || term.is(heads::detach), inputs, is_whole);
}

bool takes_from_within(const Record& call, const Formula& formula) {
  return std::ranges::any_of(call.operands, [&](const Operand& x) {
    return formula.inputs.contains(&x) || (x.origin && takes_from_within(*x.origin, formula));
  });
}

// An operand is as good as an input if it is the same tensor, and nothing reaches around it.
bool is_input(const Operand& operand, const Formula& formula) {
  const auto is_same = [&](const Operand* x) { return x->origin == operand.origin; };
  return !operand.origin || formula.inputs.contains(&operand) ||
         (std::ranges::any_of(formula.inputs, is_same) && !takes_from_within(*operand.origin, formula));
}

void find_bypassed(const Record& call, Formula& formula) {
  // A square may be the product of two equal views.
  if (call.operands.size() == 2 && call.reading->is_square &&
      !(call.operands[0].held.edge == call.operands[1].held.edge))
    formula.twins.insert(formula.twins.end(), {call.operands[0].held.edge, call.operands[1].held.edge});
  for (const Operand& operand : call.operands) {
    if (is_input(operand, formula) || std::ranges::count(formula.bypassed, operand.origin.get())) continue;
    formula.bypassed.push_back(operand.origin.get());
    find_bypassed(*operand.origin, formula);
  }
}

// Tensors that a mask is computed from, as terms.
class Given {
 public:
  Term operator()(const Tensor& x) {
    tensors_.push_back(has_tangent(x) || is_within_transform() ? x.detach() : x);
    return Term(TermNode{.head = &heads::tensor, .number = double(tensors_.size()), .is_held = true});
  }
  Tensor evaluate(const Term& term, at::ScalarType type) const {
    const at::NoGradGuard no_grad;
    return stabilize::evaluate(term, type, [&](const TermNode& x) {
      return x.operand ? x.operand->held.tensor().detach() : tensors_[x.number - 1];
    });
  }

 private:
  Tensors tensors_;
};

// 1 where an operand is what its record says. Rounding, and a rescue on the way, may move its last few digits.
Term is_as_recorded(const Term& actual, const Term& recorded, at::ScalarType type, bool has_cancelled) {
  const bool is_half = c10::elementSize(type) == 2;
  const double eps = type == at::kDouble  ? 0x1p-52
                     : type == at::kFloat ? 0x1p-23
                     : type == at::kHalf  ? 0x1p-10
                                          : 0x1p-7;
  const double tiny = type == at::kDouble ? 0x1p-1022 : type == at::kHalf ? 0x1p-14 : 0x1p-126;
  const Term allowed = as_is(heads::abs(actual) * (is_half ? 16 * eps : 1024 * eps)) + (has_cancelled ? 8 * eps : tiny);
  const Term is_close =
      is_less(heads::abs(actual - recorded), where(is_less(heads::abs(actual), math::kInfinity), allowed, 0));
  return where(equals(actual, actual), where(equals(actual, recorded), 1, is_close),
               where(equals(recorded, recorded), 0, 1));
}

bool broadcasts_to(const Tensor& x, const Tensor& result) {
  bool fits = x.dim() <= result.dim();
  for (int64_t d = -x.dim(); fits && d < 0; ++d)
    fits = equal(x.sym_size(d), 1) || equal(x.sym_size(d), result.sym_size(d));
  return fits;
}

// The entries to rescue. A write that nothing has noticed shows as an operand that its record does not give.
Tensor entries_to_rescue(const Formula& formula, Arguments arguments, const Tensor& written, const Tensor& stable) {
  const Identity& identity = *formula.rewrite.identity;
  const bool is_entrywise = !formula.call->reading->reduces;
  Given given;
  const Term result = given(written), value = given(stable);
  Term mask = where(heads::flat(result), 0, equals(value, value));  // the first input gives the mask its layout
  if (identity.flags & Identity::kIsLength) mask = where(equals(value, result), 0, mask);
  const Sign sign = sign_of(identity.symptom, formula.rewrite.scale, formula.rewrite.is_shifted, arguments, written);
  if (sign.subject.defined() && is_entrywise && broadcasts_to(sign.subject, written))
    mask = where(mask, is_within(sign.subject.is_same(written) ? result : given(sign.subject), sign.range), 0);
  if (identity.flags & Identity::kIsLength && singular::peek(written).defined() &&
      singular::has_entry(given.evaluate(mask, written.scalar_type()), {1, 1}) == false)
    return {};

  // A compiler's graph has no writes that it does not see.
  for (const Operand& operand : formula.call->operands) {
    if (identity.flags & Identity::kUnchecked || is_compiling() || is_input(operand, formula)) continue;
    const Tensor& actual = arguments[operand.position].toTensor();
    Comparison same;
    const Term recorded =
        stable_form(term_of(*formula.call, operand, [&](const Operand& x) { return is_input(x, formula); }), same);
    if (recorded.has([](const Term& x) { return x.is(heads::tensor) && !x->is_held; })) return {};
    const Term agrees = is_as_recorded(given(actual), given(given.evaluate(recorded, actual.scalar_type())),
                                       actual.scalar_type(), identity.symptom == Symptom::kOperandSmall);
    mask = where(mask, is_entrywise ? agrees : given(given.evaluate(agrees, at::kBool).all()), 0);
  }
  return given.evaluate(mask, at::kBool);
}

}  // namespace rescuing

std::shared_ptr<Formula> Formula::of(RecordPointer call, c10::function_ref<bool(const Operand&)> keeps) {
  Comparison same;
  std::optional<Rewrite> found = stabilize::rewrite(term_of(*call, keeps), same);
  if (!found) return nullptr;
  const auto formula =
      std::make_shared<Formula>(Formula{std::move(call), std::move(*found), {}, {}, std::move(same.twins)});
  bool is_whole = true;
  rescuing::find_inputs(formula->rewrite.result, false, formula->inputs, is_whole);
  rescuing::find_bypassed(*formula->call, *formula);
  return is_whole && std::ranges::none_of(formula->bypassed, &Record::was_overwritten) ? formula : nullptr;
}

Suspicion suspicion_of(const Record& call) {
  struct Entry {
    uint64_t hash = 0;
    Suspicion suspicion;
  };
  thread_local std::vector<Entry> cache(4096);
  Entry& entry = cache[call.hash % cache.size()];
  if (entry.hash == call.hash) return entry.suspicion;
  Comparison same{.is_hopeful = true};
  const std::optional<Rewrite> found =
      rewrite(term_of(call, [](const Operand&) { return true; }, /*is_hopeful=*/true), same);
  entry = {call.hash, found ? Suspicion{found->identity, found->scale, found->is_shifted} : Suspicion{}};
  return entry.suspicion;
}

std::optional<bool> shows_symptom(const Suspicion& suspicion, Arguments arguments, const Tensor& written) {
  const Sign sign = sign_of(suspicion.identity->symptom, suspicion.scale, suspicion.is_shifted, arguments, written);
  return sign.subject.defined() ? singular::has_entry(sign.subject, sign.range) : true;
}

Tensor rescue(const Formula& formula, Arguments arguments, const Tensor& written) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const Identity& identity = *formula.rewrite.identity;
  const Term& term = formula.rewrite.result;
  std::vector<std::pair<const Held*, Tensor>> inputs;
  const auto input = [&](const TermNode& node) {
    const Held& held = node.operand->held;
    const auto found = std::ranges::find_if(
        inputs, [&](const auto& x) { return x.first->edge == held.edge && x.first->is_same(held); });
    if (found != inputs.end()) return found->second;
    // Where torch's op did not save it, the model may overwrite it before the backward pass.
    const Tensor x = held.tensor();
    const bool is_safe =
        node.is_saved || !at::GradMode::is_enabled() || (!written.requires_grad() && !is_within_transform());
    return inputs.emplace_back(&held, is_safe ? x : is_plain(x) ? copy_without_node(x) : x.clone()).second;
  };
  const bool widens = identity.flags & Identity::kNeedsDouble && written.is_cpu();
  const Tensor stable = evaluate(term, widens ? at::kDouble : written.scalar_type(), input).to(written.scalar_type());
  if (!rescuing::broadcasts_to(stable, written)) return {};

  // A compiler drops the formula as written, unless some entries need it. A weight may be negative.
  const bool has_weight = term.has(
      [](const Term& x) { return x.is(heads::log) && is_weight(x[0]) && x[0]->operand->kind != Operand::kBool; });
  const bool is_total = is_compiling() && !(identity.flags & Identity::kOnlyAtSymptoms) && !has_weight;
  Tensor result, entries;
  if (is_total) {
    result = (*pointwise::GraphOp::of_text("v1 tt; return $1"))({written, stable})[0];
  } else {
    entries = rescuing::entries_to_rescue(formula, arguments, written, stable);
    if (!entries.defined()) return {};
    static const pointwise::RuleOp& select = pointwise::rule_op(graph::rule_named("_select"));
    result = select.call({entries, stable, written})[0];
  }

  if (!result.grad_fn()) return result;
  std::vector<Edge> intermediates = formula.twins;
  for (const Record* record : formula.bypassed) intermediates.push_back(record->edge);
  std::erase_if(intermediates, [](const Edge& x) { return !x.is_valid(); });
  // The path as written gets a gradient of 0 at the rescued entries, where its slopes may be infinite.
  for (size_t k = 0; k <= intermediates.size() && !is_total; ++k)
    singular::lend_zero_rule(k < intermediates.size() ? intermediates[k].function.get() : written.grad_fn().get());
  result.grad_fn()->add_post_hook(std::make_unique<rescuing::Detour>(std::move(intermediates), is_total ? 0 : 2));
  if (identity.flags & Identity::kIsDirection) singular::watch_direction(result, entries);
  return result;
}

}  // namespace gradops::ops::stabilize
