#include "ops/patch/stabilize/formula.h"

namespace gradops::ops::stabilize {
namespace {

void find_inputs(const Term& term, bool is_detached, std::set<const Operand*>& inputs, bool& is_whole) {
  if (term->is_held && !is_detached) inputs.insert(term->operand);
  if (term->is_held) return;
  is_whole &= !term.is(heads::tensor);
  for (const Term& x : term->arguments) find_inputs(x, is_detached || term.is(heads::detach), inputs, is_whole);
}

void find_held_multiples(const Term& term, Terms& found) {
  if (term->is_held && term.factored().first != 1) found.push_back(term);
  for (const Term& x : term->arguments) find_held_multiples(x, found);
}

// Negating a held c x gives -c x, which would compute x again from whatever lies behind it. This takes the held one.
Term from_held_multiples(const Term& term, const Terms& multiples) {
  if (term->is_held || term->operand) return term;
  const auto [factor, core] = term.factored();
  for (const Term& held : multiples) {
    const auto [own, own_core] = held.factored();
    if (&*own_core == &*core && !core->is_held && std::abs(factor) == std::abs(own))
      return factor / own * heads::as_is(held);
  }
  Terms arguments;
  bool has_changed = false;
  for (const Term& x : term->arguments)
    arguments.push_back(from_held_multiples(x, multiples)), has_changed |= &*arguments.back() != &*x;
  return has_changed ? term.with(std::move(arguments)) : term;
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

std::shared_ptr<Formula> Formula::of(RecordPointer call, c10::function_ref<bool(const Operand&)> keeps, Depth depth) {
  Comparison same;
  const Term written = term_of(*call, keeps, depth);
  std::optional<Rewrite> found = stabilize::rewrite(written, same);
  if (!found) return nullptr;
  Terms multiples;
  find_held_multiples(written, multiples);
  if (!multiples.empty()) found->result = from_held_multiples(found->result, multiples);
  const auto formula =
      std::make_shared<Formula>(Formula{std::move(call), std::move(*found), {}, {}, std::move(same.twins), depth});
  bool is_whole = true;
  find_inputs(formula->rewrite.result, false, formula->inputs, is_whole);
  find_bypassed(*formula->call, *formula);
  return is_whole && std::ranges::none_of(formula->bypassed, &Record::was_overwritten) ? formula : nullptr;
}

Suspicion suspicion_of(const Record& call) {
  thread_local std::unordered_map<uint64_t, Suspicion> known;
  if (const auto found = known.find(call.hash); found != known.end()) return found->second;
  if (known.size() >= 4096) known.clear();  // a number that changes at each step makes a new formula each time
  Comparison same{.is_hopeful = true};
  const std::optional<Rewrite> found =
      rewrite(term_of(call, [](const Operand&) { return true; }, Depth::kHopeful), same);
  return known[call.hash] = found ? Suspicion{found->identity, found->scale, found->is_shifted} : Suspicion{};
}

}  // namespace gradops::ops::stabilize
