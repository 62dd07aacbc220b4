#include "ops/patch/stabilize/term.h"

namespace gradops::ops::stabilize {
namespace {

Term node(const Head& head, Terms arguments) { return Term(TermNode{&head, std::move(arguments)}); }

Term scaled(double factor, const Term& x) {
  if (factor == 1) return x;
  if (x.is_number()) return factor * x->number;
  const auto [own, core] = x.factored();
  if (!std::isnormal(factor * own)) return node(heads::mul, {factor, x});
  return factor * own == 1 ? core : node(heads::mul, {factor * own, core});
}

bool is_one(const Term& x) { return x.is_number() && x->number == 1; }

bool have_same_options(const Record& a, const Record& b) {
  const auto is_same = [](const IValue& x, const IValue& y) {
    if (x.isList() && y.isList())
      return std::ranges::equal(x.toListRef(), y.toListRef(),
                                [](auto& i, auto& j) { return i.isInt() ? j.isInt() && i == j : i.isSameIdentity(j); });
    return x.isScalar() && !x.isSymInt() ? x.tagKind() == y.tagKind() && x == y : x.isSameIdentity(y);
  };
  return a.op == b.op && a.output == b.output && std::ranges::equal(a.arguments, b.arguments, is_same);
}

}  // namespace

Term::Term(double number) : Term(TermNode{.head = &heads::number, .number = number}) {}

bool Term::is_number() const { return is(heads::number); }

Term Term::with(Terms arguments) const { return apply(*node_->head, std::move(arguments), node_->along, node_->call); }

std::pair<double, Term> Term::factored() const {
  static const Term& one = *new Term(1);
  if (is_number() && std::isnormal(node_->number)) return {node_->number, one};
  if (is(heads::mul) && (*this)[0].is_number() && std::isnormal((*this)[0]->number))
    return {(*this)[0]->number, (*this)[1]};
  return {1, *this};
}

bool Term::has(c10::function_ref<bool(const Term&)> holds) const {
  return holds(*this) ||
         (!node_->is_held && std::ranges::any_of(node_->arguments, [&](const Term& x) { return x.has(holds); }));
}

// Two addends are never merged, so that rounding cannot swallow an epsilon.
Term operator+(const Term& a, const Term& b) {
  if (a.is_number() && b.is_number()) return a->number + b->number;
  if (b.is_number()) return b + a;
  if (a.is_number() && a->number == 0) return b;
  const auto [first, x] = a.factored();
  const auto [second, y] = b.factored();
  if (a.is_number()) {
    const double common = std::copysign(second, first);
    if (std::isnormal(first / common))
      return scaled(common, node(heads::add, {scaled(1 / common, a), scaled(second / common, y)}));
  }
  if (std::abs(first) != std::abs(second)) return node(heads::add, {a, b});
  const double common = std::max(first, second);
  return scaled(common, node(heads::add, {first == common ? x : -x, second == common ? y : -y}));
}

Term operator*(const Term& a, const Term& b) {
  if (a.is_number() || b.is_number()) return a.is_number() ? scaled(a->number, b) : scaled(b->number, a);
  const auto [first, x] = a.factored();
  const auto [second, y] = b.factored();
  const auto is_inverse = [](const Term& z) { return z.is(heads::div) && is_one(z[0]); };
  return scaled(first, scaled(second, is_inverse(y) ? x / y[1] : is_inverse(x) ? y / x[1] : node(heads::mul, {x, y})));
}

Term operator/(const Term& a, const Term& b) {
  const auto [first, x] = a.factored();
  const auto [second, y] = b.factored();
  return scaled(first, scaled(1 / second, is_one(y) ? x : node(heads::div, {x, y})));
}

Term apply(const Head& head, Terms x, Dims along, const Record* call) {
  if (&head == &heads::add) return x[0] + x[1];
  if (&head == &heads::mul) return x[0] * x[1];
  if (&head == &heads::div) return x[0] / x[1];
  if (&head == &heads::log && x[0].is_number()) return std::log(x[0]->number);
  if (&head == &heads::sqrt || &head == &heads::square || &head == &heads::sum) {
    const auto [factor, core] = x[0].factored();
    const double outside = &head == &heads::sqrt     ? std::sqrt(factor)
                           : &head == &heads::square ? factor * factor
                                                     : factor;
    if (factor != 1 && std::isnormal(outside) && !core.is_number())
      return scaled(outside, apply(head, {core}, std::move(along), call));
  }
  return Term(TermNode{.head = &head, .arguments = std::move(x), .along = std::move(along), .call = call});
}

bool Comparison::operator()(const Term& a, const Term& b) {
  const Operand *first = a->operand, *second = b->operand;
  if (first && second && first->origin && first->origin == second->origin) return true;
  if (is_hopeful && a.is(heads::tensor) && b.is(heads::tensor)) return true;
  const auto edge_of = [](const Operand& x) { return x.origin ? x.origin->edge : x.held.edge; };
  const bool is_same =
      (a->is_held && b->is_held && !is_hopeful && first->held.is_same(second->held)) ||
      (a->head == b->head && !a.is(heads::tensor) && a->number == b->number &&
       (is_hopeful || (a->along.dims == b->along.dims && a->along.keepdim == b->along.keepdim &&
                       a->along.is_mean == b->along.is_mean && (!a->call || have_same_options(*a->call, *b->call)))) &&
       std::ranges::equal(a->arguments, b->arguments, std::ref(*this)));
  if (is_same && first && second && !(edge_of(*first) == edge_of(*second)))
    twins.insert(twins.end(), {edge_of(*first), edge_of(*second)});
  return is_same;
}

}  // namespace gradops::ops::stabilize
