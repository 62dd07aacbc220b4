#include "ops/patch/stabilize/mend.h"

#include <ATen/ExpandUtils.h>

#include "ops/autograd/modes.h"
#include "ops/patch/stabilize/checks.h"
#include "ops/patch/stabilize/symptoms.h"
#include "ops/pointwise/cache.h"
#include "ops/pointwise/graph_op.h"

namespace gradops::ops::stabilize {
namespace mending {

// Gathering costs a search and a few allocations, and an entry about as much as four in a pass over the whole.
constexpr int64_t kLeastToGather = 1024, kGatherOneIn = 4;

using Operands = c10::SmallVector<const Operand*, 8>;

// Lists the operands that a shallow term may have, and spells all that the term depends on.
void describe(const Record& call, Operands& seen, pointwise::Words& key) {
  key.append({uintptr_t(call.reading), uint64_t(call.type) << 1 | call.is_direct});
  for (const IValue& x : call.arguments)
    key.push_back(
        std::bit_cast<uint64_t>(x.isDouble() || x.isInt() || x.isBool() ? x.toScalar().toDouble() : math::kNan));
  for (const Operand& operand : call.operands) {
    const bool is_held = operand.held.is_intact(), goes_on = looks_behind(call, operand, is_held, Depth::kShallow);
    const auto first = [&](auto is_twin) { return uint64_t(std::ranges::find_if(seen, is_twin) - seen.begin()); };
    key.append({uint64_t(operand.kind) << 2 | is_held << 1 | goes_on,
                first([&](const Operand* x) { return operand.origin && x->origin == operand.origin; }),
                first([&](const Operand* x) { return x->held.is_same(operand.held); })});
    seen.push_back(&operand);
    if (goes_on) describe(*operand.origin, seen, key);
  }
}

// Its graph takes the result as written, and then the operands at those places in the list.
struct Plan {
  size_t weight() const { return op ? op->weight() : 1024; }

  pointwise::GraphOp::Pointer op;  // null if there is none
  c10::SmallVector<size_t, 4> places;
};

Plan make_plan(const RecordPointer& call, const Identity& identity, const Operands& seen, at::ScalarType type) {
  using heads::where;
  const std::shared_ptr<Formula> formula = Formula::of(call, [](const Operand&) { return true; }, Depth::kShallow);
  if (!formula || formula->rewrite.identity != &identity) return {};
  const auto leaf = [](const Operand* x) {
    return Term(TermNode{.head = &heads::tensor, .operand = x, .is_held = true});
  };
  const Term written = leaf(nullptr), value = heads::as_is(formula->rewrite.result);
  const auto [subject, range] = range_of(identity.symptom, formula->rewrite.scale, formula->rewrite.is_shifted, type);
  Term mask = where(heads::equals(value, value), is_within(written, range), 0);
  for (const Operand& operand : call->operands) {
    if (formula->is_input(operand)) continue;
    const std::optional<Term> agrees = is_as_recorded(*formula, operand, leaf(&operand), narrowest_type(*formula, type),
                                                      [](const Term& x) { return heads::as_is(x); });
    if (!agrees) return {};
    mask = where(mask, *agrees, 0);
  }
  const Term whole = where(mask, value, written);

  Plan plan;
  const auto input_of = [&](const Term& x) {
    const size_t place = std::ranges::find(seen, x->operand) - seen.begin();
    if (!std::ranges::count(plan.places, place)) plan.places.push_back(place);
    return 1 + std::ranges::find(plan.places, place) - plan.places.begin();
  };
  const auto is_not_elementwise = [&](const Term& x) {
    if (x->is_held && x->operand) input_of(x);
    return !x->is_held && x->head->compute;
  };
  if (subject != Subject::kResult || whole.has(is_not_elementwise)) return {};
  graph::Builder builder(std::vector<bool>(1 + plan.places.size()));
  const graph::Symbol result = symbol_of(whole, [&](const Term& x) {
    return x->is_held ? std::optional(graph::Symbol::of_node(x->operand ? input_of(x) : 0)) : std::nullopt;
  });
  plan.op = pointwise::GraphOp::of(builder.finish({{result.node(), type}}));
  return plan;
}

}  // namespace mending

bool needs_only_value(const Suspicion& suspicion, const Tensor& written) {
  const Identity& identity = *suspicion.identity;
  if (identity.flags & Identity::kOnlyValue) return true;
  if (identity.flags & Identity::kOnlyValueInRange) {
    const auto far = range_of(Symptom::kLogOutOfRange, suspicion.scale, suspicion.is_shifted, written.scalar_type());
    return singular::has_entry(written, far.second) == false;
  }
  // A rule on a half type has a kernel of its own, whose bits a graph would not give.
  return identity.symptom == Symptom::kCancelled && !written.requires_grad() && written.element_size() > 2;
}

bool mend(const RecordPointer& call, const Suspicion& suspicion, Arguments arguments, const Tensor& written) {
  using namespace mending;
  const Identity& identity = *suspicion.identity;
  const auto is_usable = [](const Tensor& x) { return is_plain(x) && !x.is_meta() && !has_tangent(x); };
  if (!is_usable(written) || !written.is_non_overlapping_and_dense() || !needs_only_value(suspicion, written))
    return false;
  Operands seen;
  pointwise::Words key{uint64_t(written.scalar_type()), uintptr_t(&identity)};
  describe(*call, seen, key);
  thread_local pointwise::CacheByWords<Plan> plans;
  const auto plan =
      plans.find(key, [&] { return std::make_shared<Plan>(make_plan(call, identity, seen, written.scalar_type())); });
  if (!plan->op) return false;

  Stack inputs{written};
  bool may_gather = is_readable(written) && written.numel() >= kLeastToGather && written.is_contiguous();
  for (const size_t place : plan->places) {
    const Operand& operand = *seen[place];
    const bool is_argument = std::ranges::any_of(call->operands, [&](const Operand& x) { return &x == &operand; });
    const Tensor& x =
        inputs.emplace_back(is_argument ? arguments[operand.position].toTensor() : operand.held.tensor()).toTensor();
    if (!is_usable(x) || !at::is_expandable_to(x.sizes(), written.sizes())) return false;
    may_gather &= x.is_contiguous() && (x.numel() == written.numel() || x.dim() == 0);
  }
  const singular::Magnitudes range =
      range_of(identity.symptom, suspicion.scale, suspicion.is_shifted, written.scalar_type()).second;
  const auto places =
      may_gather ? singular::find_entries(written, range, written.numel() / kGatherOneIn) : std::nullopt;
  for (IValue& x : inputs) {
    if (places && x.toTensor().dim() > 0) x = singular::gather_entries(x.toTensor(), *places);
  }
  if (places && places->empty()) return false;
  const Tensor before = inputs[0].toTensor(), after = plan->op->run_directly(inputs, &before)[0];
  if (places) return singular::scatter_entries(after, *places, written), true;
  const at::AutoDispatchBelowADInplaceOrView uncounted;
  if (!after.is_same(written)) written.copy_(after);
  return true;
}

}  // namespace gradops::ops::stabilize
