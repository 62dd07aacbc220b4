#include "ops/patch/stabilize/rescue.h"

#include <ATen/EmptyTensor.h>

#include <span>

#include "ops/autograd/modes.h"
#include "ops/patch/stabilize/checks.h"
#include "ops/patch/stabilize/detour.h"
#include "ops/patch/stabilize/readings.h"
#include "ops/patch/stabilize/recover.h"
#include "ops/patch/stabilize/symptoms.h"
#include "ops/pointwise/graph_op.h"
#include "ops/singular/lengths.h"

namespace gradops::ops::stabilize {
namespace rescuing {

using heads::where, heads::equals, heads::as_is;

// Gathering costs some ten calls, and an entry as much as a few dozen in a pass over the whole.
constexpr int64_t kLeastToGather = 8192, kGatherOneIn = 32;

bool broadcasts_to(const Tensor& x, const Tensor& result) {
  bool fits = x.dim() <= result.dim();
  for (int64_t d = -x.dim(); fits && d < 0; ++d)
    fits = equal(x.sym_size(d), 1) || equal(x.sym_size(d), result.sym_size(d));
  return fits;
}

// A weight may be negative. The stable form is then NaN, where the formula as written may be right.
bool is_log_of_weight(const Term& x) {
  return x.is(heads::log) && is_weight(x[0]) && x[0]->operand->kind != Operand::kBool;
}

bool has_linear_part(const Term& x) {
  if (x->is_held) return x->operand->kind == Operand::kDifferentiable;
  const bool is_linear = x.is(heads::add) || x.is(heads::mul) || x.is(as_is) || x.is(heads::move) || x.is(where);
  return is_linear && std::ranges::any_of(x->arguments, has_linear_part);
}

class Rescue {
 public:
  Rescue(const Formula& formula, Arguments arguments, const Tensor& written)
      : formula_(formula),
        identity_(*formula.rewrite.identity),
        arguments_(arguments),
        written_(written),
        sign_(sign_of(identity_.symptom, formula.rewrite.scale, formula.rewrite.is_shifted, arguments, written)) {}

  Tensor run() {
    // A compiler's row ops lack the zero rule that a negative weight would need.
    if (is_compiling() && formula_.rewrite.result.has(is_log_of_weight)) return {};
    if (is_on_gpu(written_) && may_skip_written_path()) return with_stable_derivatives();
    choose_places();
    const bool widens = identity_.flags & Identity::kNeedsDouble && written_.is_cpu();
    const Tensor stable =
        evaluate(formula_.rewrite.result, widens ? at::kDouble : written_.scalar_type(), [&](const TermNode& x) {
          return input(x);
        }).to(written_.scalar_type());
    if (!places_.defined() && !broadcasts_to(stable, written_)) return {};

    // A compiler then drops the formula as written.
    if (identity_.symptom == Symptom::kAlways || (is_compiling() && !(identity_.flags & Identity::kOnlyAtSymptoms)))
      return finish((*pointwise::GraphOp::of_text("v1 tt; return $1"))({written_, stable})[0], 0, /*is_mixed=*/false);

    const Tensor entries = [&] {
      const at::NoGradGuard no_grad;
      const std::optional<Term> mask =
          entries_to_rescue(given(gathered(written_)), given(stable), /*needs_symptom=*/true);
      return mask ? value_of(*mask, at::kBool) : Tensor();
    }();
    if (!entries.defined()) return {};
    if (places_.defined()) {
      const bool takes_all =
          std::ranges::all_of(std::span(entries.const_data_ptr<bool>(), entries.numel()), std::identity());
      if (takes_all && stable.sizes() == places_.sizes())
        return finish(written_.put(places_, stable), 0, /*is_mixed=*/true);
      const Tensor chosen = entries.nonzero().flatten();
      return finish(written_.put(places_.index_select(0, chosen), stable.expand_as(entries).index_select(0, chosen)), 0,
                    /*is_mixed=*/true);
    }
    static const pointwise::RuleOp& select = pointwise::rule_op(graph::rule_named("_select"));
    const Tensor result = finish(select.call({entries, stable, written_})[0], 2, /*is_mixed=*/true);
    if (identity_.flags & Identity::kIsDirection && result.grad_fn()) singular::watch_direction(result, entries);
    return result;
  }

 private:
  // Not after a sum, to which a kernel of the model's own may have added those of other devices.
  bool may_skip_written_path() const {
    const auto is_total = [](const Record* x) { return x->reading->is_sum; };
    const auto is_known = [&](const Operand* x) { return can_recover(formula_, *x); };
    return is_plain(written_) && !has_tangent(written_) && identity_.symptom != Symptom::kAlways &&
           !(identity_.flags & (Identity::kOnlyAtSymptoms | Identity::kNeedsDouble)) &&
           !formula_.rewrite.result.has(is_log_of_weight) && std::ranges::none_of(formula_.bypassed, is_total) &&
           (!written_.requires_grad() || std::ranges::all_of(formula_.inputs, is_known));
  }

  // A GPU rescues every call, and a backward pass through both forms would move three times the bytes. So every entry
  // takes the derivatives of the stable form, and its value too: an exact slope would harm a rounded value.
  Tensor with_stable_derivatives() {
    for (const Operand* x : formula_.inputs) {
      if (const Tensor original = written_.requires_grad() ? recover(formula_, *x) : Tensor(); original.defined())
        inputs_.emplace_back(&x->held, original);
    }
    const Term result = given(written_), stable = as_is(formula_.rewrite.result);
    const std::optional<Term> mask = [&] {
      const at::NoGradGuard no_grad;
      return entries_to_rescue(result, stable, /*needs_symptom=*/false);
    }();
    if (!mask) return {};
    // As in torch, the gradient must have a history even if it is constant.
    const Term weight = has_linear_part(stable) ? 1 + heads::flat(stable) : 1;
    const Tensor both =
        evaluate(heads::rescued(result, *mask, stable, weight), written_.scalar_type(), [&](const TermNode& x) {
          const auto is_it = [&](const Operand* taken) { return taken->held.is_same(x.operand->held); };
          return !x.operand                                    ? given_[x.number - 1]
                 : std::ranges::any_of(formula_.inputs, is_it) ? input(x)
                                                               : x.operand->held.tensor().detach();
        });
    return both.dim() == written_.dim() && broadcasts_to(both, written_) ? finish(both, 0, /*is_mixed=*/false)
                                                                         : Tensor();
  }

  // An elementwise formula on the CPU is computed only at the few entries that have the symptom.
  void choose_places() {
    const auto is_flat = [&](const Tensor& x) {
      return is_readable(x) && !has_tangent(x) && x.is_contiguous() &&
             (x.sizes() == written_.sizes() || x.numel() == 1);
    };
    if (!is_readable(written_) || written_.numel() < kLeastToGather || identity_.flags & Identity::kIsDirection ||
        !sign_.subject.defined() || sign_.subject.sizes() != written_.sizes() || !is_flat(written_) ||
        !is_flat(sign_.subject))
      return;
    const auto spoils = [&](const Term& x) {
      return x->is_held ? !is_flat(x->operand->held.tensor()) : x->head->compute != nullptr;
    };
    const auto is_spoilt = [&](const Operand& x) {
      return !is_flat(arguments_[x.position].toTensor()) || recorded(formula_, x).has(spoils);
    };
    if (formula_.rewrite.result.has(spoils) || std::ranges::any_of(formula_.call->operands, is_spoilt)) return;
    if (const auto found = singular::find_entries(sign_.subject, sign_.range, written_.numel() / kGatherOneIn)) {
      places_ = at::detail::empty_cpu({std::ssize(*found)}, at::kLong);
      std::ranges::copy(*found, places_.data_ptr<int64_t>());
    }
  }

  Tensor gathered(const Tensor& x) const {
    if (!places_.defined()) return x;
    if (x.numel() == 1) return x.view({1}).clone();
    if (is_recorded(x)) return x.view({-1}).index_select(0, places_);
    return singular::gather_entries(x, {places_.const_data_ptr<int64_t>(), size_t(places_.numel())});
  }

  // Where torch's op did not save it, the model may overwrite it before the backward pass.
  Tensor input(const TermNode& node) {
    const Held& held = node.operand->held;
    const auto found = std::ranges::find_if(
        inputs_, [&](const auto& x) { return x.first->edge == held.edge && x.first->is_same(held); });
    if (found != inputs_.end()) return found->second;
    const auto is_spared = [&](const Term& x) { return x.is(heads::softmax) || x.is(heads::log_softmax); };
    const Term core = formula_.rewrite.result.factored().second;
    const bool is_safe = node.is_saved || places_.defined() || !at::GradMode::is_enabled() ||
                         (!written_.requires_grad() && !is_within_transform()) ||
                         (is_spared(core) && core[0]->is_held);  // these save only their results
    return inputs_.emplace_back(&held, is_safe ? gathered(held.tensor()) : held.private_tensor()).second;
  }

  // A tensor that a mask is computed from, as a term.
  Term given(const Tensor& x) {
    given_.push_back(has_tangent(x) || is_within_transform() ? x.detach() : x);
    return Term(TermNode{.head = &heads::tensor, .number = double(given_.size()), .is_held = true});
  }

  Tensor value_of(const Term& term, at::ScalarType type) const {
    return evaluate(term, type, [&](const TermNode& x) {
      const Tensor held = x.operand ? x.operand->held.tensor() : Tensor();
      return x.operand ? gathered(places_.defined() ? held : held.detach()) : given_[x.number - 1];
    });
  }

  std::optional<Term> entries_to_rescue(const Term& result, const Term& value, bool needs_symptom) {
    const bool is_entrywise = !formula_.call->reading->reduces;
    Term mask = where(heads::flat(result), 0, equals(value, value));  // the first input gives the mask its layout
    if (identity_.flags & Identity::kIsLength) mask = where(equals(value, result), 0, mask);
    const Tensor& subject = sign_.subject;
    if (needs_symptom && subject.defined() && is_entrywise && !places_.defined() && broadcasts_to(subject, written_))
      mask = where(mask, is_within(subject.is_same(written_) ? result : given(subject), sign_.range), 0);
    // The diagonal of a distance matrix has the symptom, and needs no rescue.
    if (identity_.flags & Identity::kIsLength && singular::peek(written_).defined() &&
        singular::has_entry(value_of(mask, written_.scalar_type()), {1, 1}) == false)
      return {};

    const at::ScalarType narrowest = narrowest_type(formula_, written_.scalar_type());
    // A compiler's graph has no writes that it does not see.
    for (const Operand& operand : formula_.call->operands) {
      if (identity_.flags & Identity::kUnchecked || is_compiling() || formula_.is_input(operand)) continue;
      // Within the mask's own graph, these would be computed in another type. bfloat16 has the range of that type.
      const auto has_other_type = [&](const Term& x) {
        return x->is_held ? x->operand->held.tensor().scalar_type() != narrowest : x->head->compute != nullptr;
      };
      const Term actual = given(gathered(arguments_[operand.position].toTensor()));
      const std::optional<Term> agrees = is_as_recorded(formula_, operand, actual, narrowest, [&](const Term& term) {
        const bool can_join =
            is_entrywise && narrowest == written_.scalar_type() && narrowest != at::kHalf && !term.has(has_other_type);
        return can_join ? as_is(term) : given(value_of(term, narrowest));
      });
      if (!agrees) return {};
      mask = where(mask, is_entrywise ? *agrees : given(value_of(*agrees, at::kBool).all()), 0);
    }
    return mask;
  }

  // With `is_mixed`, the path as written gets a gradient of 0 at the rescued entries, where its slopes may be infinite.
  Tensor finish(const Tensor& result, size_t place_of_written, bool is_mixed) const {
    if (!result.grad_fn()) return result;
    std::vector<Edge> intermediates = formula_.twins;
    for (const Record* record : formula_.bypassed) intermediates.push_back(record->edge);
    std::erase_if(intermediates, [](const Edge& x) { return !x.is_valid(); });
    for (size_t k = 0; k <= intermediates.size() && is_mixed; ++k)
      singular::lend_zero_rule(k < intermediates.size() ? intermediates[k].function.get() : written_.grad_fn().get());
    singular::keep_power(result, written_);
    add_detour(result, place_of_written, std::move(intermediates));
    return result;
  }

  const Formula& formula_;
  const Identity& identity_;
  const Arguments arguments_;
  const Tensor& written_;
  const Sign sign_;
  Tensor places_;  // of the gathered entries, if they are
  std::vector<std::pair<const Held*, Tensor>> inputs_;
  Tensors given_;
};

}  // namespace rescuing

std::optional<bool> shows_symptom(const Suspicion& suspicion, Arguments arguments, const Tensor& written) {
  const Sign sign = sign_of(suspicion.identity->symptom, suspicion.scale, suspicion.is_shifted, arguments, written);
  return sign.subject.defined() ? singular::has_entry(sign.subject, sign.range) : true;
}

Tensor rescue(const Formula& formula, Arguments arguments, const Tensor& written) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  return rescuing::Rescue(formula, arguments, written).run();
}

}  // namespace gradops::ops::stabilize
