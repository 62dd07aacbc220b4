// Matches the identities' patterns against a term.
#include "ops/patch/stabilize/identities.h"

namespace gradops::ops::stabilize {
namespace matching {

using heads::add, heads::mul, heads::move;

// `rest` matches what remains of the whole pattern, so that a wrong order of two operands can be taken back.
bool matches(const Term& pattern, const Term& term, Match& match, c10::function_ref<bool()> rest) {
  if (pattern.is(heads::variable)) {
    std::optional<Term>& value = match.values[int(pattern->number)];
    if (value) return match.same(*value, term) && rest();
    if (pattern->accepts && !pattern->accepts(term)) return false;
    value = term;
    return rest() || (value.reset(), false);
  }
  const size_t count = pattern->arguments.size();
  if (pattern->head != term->head || pattern->number != term->number || count > term->arguments.size()) return false;
  if (term->head->compute) match.calls.push_back(term);
  for (const bool swaps : {false, true}) {
    const auto from = [&](const auto& self, size_t k) -> bool {
      return k == count ? rest()
                        : matches(pattern[k], term[swaps ? 1 - k : k], match, [&] { return self(self, k + 1); });
    };
    if (from(from, 0)) return true;
    if (!term.is(add) && !term.is(mul)) break;
  }
  if (term->head->compute) match.calls.pop_back();
  return false;
}

Term substituted(const Term& pattern, const Match& match) {
  if (pattern.is(heads::variable)) return match[pattern];
  if (pattern.is_number()) return pattern;
  Terms arguments;
  for (const Term& x : pattern->arguments) arguments.push_back(substituted(x, match));
  if (!pattern->head->compute) return pattern.with(std::move(arguments));
  return apply(*pattern->head, std::move(arguments), match.calls[0]->along, match.calls[0]->call);
}

// The functions whose operands are only ever the variables of patterns.
bool is_opaque(const Term& x) {
  using namespace heads;
  for (const Head* head : {&add, &mul, &heads::div, &heads::log, &heads::log1p, &heads::sqrt, &heads::pow, &heads::abs,
                           &heads::acos, &sum, &cumsum, &move, &where, &bce, &logaddexp, &heads::hypot}) {
    if (x.is(*head)) return false;
  }
  return x->is_held || x->operand || x->arguments.empty() || x.is(as_is);
}

Term each(const Term& moved, c10::function_ref<Term(const Term&)> change) {
  Terms parts;
  for (const Term& x : moved->arguments) parts.push_back(change(x));
  return moved.with(std::move(parts));
}

// sigmoid(x)[i] is sigmoid(x[i]), so that no pattern needs to know of moves. The parts of a `cat` must all be alike.
std::optional<Term> moved_inwards(const Term& moved) {
  const Term& first = moved[0];
  const bool has_number = first->arguments.size() == 2 && first[0].is_number();
  if (first->head->compute || first.is(heads::as_is) || first->arguments.size() != 1u + has_number) return std::nullopt;
  const auto is_alike = [&](const Term& x) {
    return x->head == first->head && (!has_number || (x[0].is_number() && x[0]->number == first[0]->number));
  };
  if (!std::ranges::all_of(moved->arguments, is_alike)) return std::nullopt;
  const Term inner = each(moved, [](const Term& x) { return x->arguments.back(); });
  const bool stops =
      std::ranges::any_of(inner->arguments, [&](const Term& x) { return x->is_held && !first.is(heads::square); });
  const Term further = (stops ? std::nullopt : moved_inwards(inner)).value_or(inner);
  return has_number ? first.with({first[0], further}) : first.with({further});
}

Term with_stable_arguments(const Term& term, Comparison& same) {
  Terms arguments;
  bool has_changed = false;
  for (const Term& x : term->arguments)
    arguments.push_back(stable_form(x, same)), has_changed |= &*arguments.back() != &*x;
  return has_changed ? term.with(std::move(arguments)) : term;
}

// The result for a direction holds only at the origin, so that identity is only for a whole formula.
std::optional<Rewrite> rewrite_root(const Term& term, Comparison& same, bool is_whole = false) {
  const auto [scale, core] = term.factored();
  if (core.is(heads::log) || core.is(heads::sqrt) || core.is(heads::acos)) {
    // log(c x) = log(c) + log(x), and all three functions pass through a move.
    const auto [factor, inner] = core[0].factored();
    if (core.is(heads::log) && std::abs(factor) != 1) {
      std::optional<Rewrite> found = rewrite_root(heads::log(std::copysign(1, factor) * inner), same);
      if (found)
        found->result = scale * (heads::as_is(found->result) + std::log(std::abs(factor))), found->is_shifted = true;
      return found;
    }
    if (core[0].is(move)) {
      std::optional<Rewrite> found;
      const Term result = each(core[0], [&](const Term& part) {
        const std::optional<Rewrite> own = rewrite_root(core.with({part}), same);
        if (own && (!found || own->identity->flags)) found = own;
        return own ? own->result : core.with({part});
      });
      if (found) found->result = scale * heads::as_is(result), found->scale *= scale;
      return found;
    }
  }
  for (const Identity& identity : identities()) {
    if (identity.pattern->head != core->head || (identity.flags & Identity::kIsDirection && !is_whole)) continue;
    Match match{same};
    const size_t twins = same.twins.size();
    if (matches(identity.pattern, core, match, [&] { return !identity.holds || identity.holds(match); }))
      return Rewrite{&identity, scale * stable_form(substituted(identity.result, match), same), scale, false};
    same.twins.resize(twins);
  }
  return std::nullopt;
}

}  // namespace matching

Term stable_form(const Term& term, Comparison& same) {
  if (matching::is_opaque(term)) return term;
  const Term inner = matching::with_stable_arguments(term, same);
  if (const std::optional<Term> moved = inner.is(heads::move) ? matching::moved_inwards(inner) : std::nullopt)
    return *moved;
  const std::optional<Rewrite> found = matching::rewrite_root(inner, same);
  return found ? found->result : inner;
}

std::optional<Rewrite> rewrite(const Term& term, Comparison& same) {
  const auto [scale, core] = term.factored();
  // log1p is the stable form of log(1 + x), unless an identity knows more about x.
  const Term written = core.is(heads::log1p) ? heads::log(1 + core[0]) : core;
  const bool is_inverse_root =
      core.is(heads::div) && core[0].is_number() && core[1].is(heads::sqrt) && !core[1]->operand;
  const Term inner = is_inverse_root ? core[1] : written;
  const Term prepared = matching::with_stable_arguments(inner, same);
  std::optional<Rewrite> found = matching::rewrite_root(prepared, same, /*is_whole=*/true);
  if (!found && &*prepared != &*inner) found = matching::rewrite_root(inner, same, /*is_whole=*/true);
  if (!found || (core.is(heads::log1p) && found->identity->result.is(heads::log1p))) return std::nullopt;
  found->result = scale * (is_inverse_root ? 1 / heads::as_is(found->result) : found->result), found->scale *= scale;
  return found;
}

}  // namespace gradops::ops::stabilize
