// What audit() learns of a formula: it runs it again, as written and in its stable form.
#include <map>

#include "ops/core/registration.h"
#include "ops/patch/stabilize/follow.h"

namespace gradops::ops::stabilize {

struct Completion {
  std::shared_ptr<Formula> formula;
  std::vector<Tensor> inputs;
  std::map<const Operand*, size_t> places;  // among the inputs
};

namespace observing {

thread_local std::shared_ptr<Observed> last;
thread_local std::shared_ptr<const Completion> selected;

// Equal views become one input. Returns whether every input is still there.
bool find_inputs(const Record& call, Completion& completion) {
  return std::ranges::all_of(call.operands, [&](const Operand& operand) {
    if (!completion.formula->is_input(operand)) return find_inputs(*operand.origin, completion);
    const auto found = std::ranges::find_if(completion.places, [&](const auto& x) {
      return (operand.origin && operand.origin == x.first->origin) || x.first->held.is_same(operand.held);
    });
    if (found == completion.places.end() && !operand.held.is_intact()) return false;
    const size_t place = found != completion.places.end() ? found->second : completion.inputs.size();
    if (place == completion.inputs.size()) completion.inputs.push_back(operand.held.tensor());
    return completion.places[&operand] = place, true;
  });
}

// Whether the operand is an input, or can be computed from the inputs.
bool can_replay(const Operand& operand, const Completion& completion) {
  const auto can = [&](const Operand& x) { return can_replay(x, completion); };
  return completion.places.contains(&operand) || (operand.origin && std::ranges::all_of(operand.origin->operands, can));
}

Tensor as_written(const Record& call, const Completion& completion, const std::vector<Tensor>& inputs) {
  Tensors operands;
  for (const Operand& operand : call.operands) {
    const auto found = completion.places.find(&operand);
    operands.push_back(found != completion.places.end() ? inputs.at(found->second)
                                                        : as_written(*operand.origin, completion, inputs));
  }
  return run_again(call, operands);
}

std::shared_ptr<const Completion> take_selected() {
  TORCH_CHECK(selected, "gradops.audit: no formula is selected");
  return std::exchange(selected, nullptr);
}

Stack replay_formula(const Stack& arguments) {
  const auto completion = take_selected();
  const std::vector<Tensor> inputs = arguments[0].toTensorVector();
  const Busy busy;
  const Formula& formula = *completion->formula;
  const Tensor written = as_written(*formula.call, *completion, inputs);
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const Tensor stable = evaluate(formula.rewrite.result, written.scalar_type(), [&](const TermNode& x) {
    const auto found = completion->places.find(x.operand);
    return found != completion->places.end() ? inputs.at(found->second)
                                             : as_written(*x.operand->origin, *completion, inputs);
  });
  return {written, formula.rewrite.identity->flags & Identity::kIsDirection
                       ? written.where(written.isnan().logical_not(), stable)
                       : stable};
}

}  // namespace observing

void observe(const RecordPointer& call, bool was_rescued, bool may_spoil_gradient) {
  std::shared_ptr<Formula> formula = Formula::of(call, [](const Operand&) { return true; });
  // Two tensors that are equal only by their records must not become two inputs.
  if (formula && !formula->twins.empty() && !was_rescued)
    formula = Formula::of(call, [](const Operand&) { return false; });
  if (!formula) return;
  const auto completion = std::make_shared<Completion>(Completion{formula});
  const auto is_lost = [&](const Term& x) { return x->is_held && !observing::can_replay(*x->operand, *completion); };
  if (!was_rescued && (!observing::find_inputs(*call, *completion) || formula->rewrite.result.has(is_lost))) return;
  const Identity& identity = *formula->rewrite.identity;
  observing::last = std::make_shared<Observed>(
      Observed{identity.formula, identity.cure, was_rescued, {}, completion, may_spoil_gradient});
  for (const Record* record : formula->bypassed) {
    if (record->edge.is_valid()) observing::last->nodes.push_back(record->edge.function->sequence_nr());
  }
}

void Observed::select() const { observing::selected = was_rewritten ? nullptr : completion; }

void begin_observing() { audits += !std::exchange(is_observed, true), observing::last = nullptr; }

std::shared_ptr<Observed> end_observing() {
  audits -= std::exchange(is_observed, false);
  return std::exchange(observing::last, nullptr);
}

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  define_composite(library, "_formula_inputs() -> Tensor[]",
                   [](const Stack&) { return Stack{observing::take_selected()->inputs}; });
  define_composite(library, "_replay_formula(Tensor[] inputs) -> (Tensor, Tensor)", observing::replay_formula);
}

}  // namespace gradops::ops::stabilize
