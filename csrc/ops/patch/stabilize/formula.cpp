#include "ops/patch/stabilize/formula.h"

#include "ops/patch/stabilize/readings.h"

namespace gradops::ops::stabilize {
namespace {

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

void find_bypassed(const Record& call, Formula& formula) {
  // A square may be the product of two equal views.
  if (call.operands.size() == 2 && call.reading->is_square &&
      !(call.operands[0].held.edge == call.operands[1].held.edge))
    formula.twins.insert(formula.twins.end(), {call.operands[0].held.edge, call.operands[1].held.edge});
  for (const Operand& operand : call.operands) {
    if (formula.is_input(operand) || std::ranges::count(formula.bypassed, operand.origin.get())) continue;
    formula.bypassed.push_back(operand.origin.get());
    find_bypassed(*operand.origin, formula);
  }
}

}  // namespace

bool Formula::is_input(const Operand& operand) const {
  const auto is_same = [&](const Operand* x) { return x->origin == operand.origin; };
  return !operand.origin || (std::ranges::any_of(inputs, is_same) && !takes_from_within(*operand.origin, *this));
}

std::shared_ptr<Formula> Formula::of(RecordPointer call, c10::function_ref<bool(const Operand&)> keeps) {
  Comparison same;
  std::optional<Rewrite> found = stabilize::rewrite(term_of(*call, keeps), same);
  if (!found) return nullptr;
  const auto formula =
      std::make_shared<Formula>(Formula{std::move(call), std::move(*found), {}, {}, std::move(same.twins)});
  bool is_whole = true;
  find_inputs(formula->rewrite.result, false, formula->inputs, is_whole);
  find_bypassed(*formula->call, *formula);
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

}  // namespace gradops::ops::stabilize
