// The backward pass: each Watch hands witnesses back, and a source uses them.
#include <ATen/ops/any.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/where.h>
#include <torch/csrc/autograd/graph_task.h>

#include "ops/autograd/modes.h"
#include "ops/pointwise/live.h"
#include "ops/singular/lengths.h"
#include "ops/singular/limit.h"
#include "ops/singular/passes.h"
#include "ops/singular/peek.h"
#include "ops/singular/poles.h"

namespace gradops::ops::singular {
namespace {

// They bound the operands of a source's kernel, and the gradients that wait for a limit.
constexpr size_t kMostWitnesses = 6;
constexpr int kMostDepth = 24;

Tensor as_witness(const Tensor& grad) {
  return grad.is_complex()                                                    ? grad.detach().ne(0)
         : grad.requires_grad() || has_tangent(grad) || is_within_transform() ? grad.detach()
                                                                              : grad;
}

// In the shape of an operand that was broadcast.
Tensor for_edge(Tensor witness, const Edge& edge) {
  const auto& operand = edge.function->input_metadata(edge.input_nr);
  const c10::SymIntArrayRef shape = operand.shape_as_dim_vector();
  const int64_t leading = witness.dim() - std::ssize(shape);
  c10::DimVector dims;
  for (int64_t d = 0; d < witness.dim(); ++d) {
    if (d < leading || (equal(shape[d - leading], 1) && !equal(witness.sym_size(d), 1))) dims.push_back(d);
  }
  if (!dims.empty()) witness = at::any(witness, c10::IntArrayRef(dims), /*keepdim=*/true).reshape_symint(shape);
  return witness.device() == operand.device() ? witness : witness.to(operand.device());
}

// An entry may have stayed in its place, or in a tensor of another shape may have gone anywhere.
void add_blindly(const Tensors& witnesses, const Tensor& result, Tensors& all) {
  for (const Tensor& x : witnesses)
    all.push_back((x.sym_sizes() == result.sym_sizes() ? x : x.any().expand_as(result)).to(result.device()));
}

// For a node that cannot run again to show what it masks, such as a custom Function.
Tensors handed_blindly(const Tensors& grads, c10::ArrayRef<Tensors> witnesses, const Tensor& result) {
  const auto same = std::ranges::find_if(grads, [&](const Tensor& x) { return x.is_same(result); });
  if (same != grads.end()) return witnesses[same - grads.begin()];
  Tensors all;
  for (const Tensors& own : witnesses) add_blindly(own, result, all);
  return all;
}

bool may_have_zero(const Tensor& x) { return !x.is_floating_point() || has_entry(x, kZero) != false; }

bool may_have_live_zero(const Tensor& grad, const Tensors& witnesses) {
  if (std::ranges::all_of(witnesses, [&](const Tensor& x) { return x.is_same(grad); }) || !may_have_zero(grad))
    return false;
  return !is_readable(grad) || !std::ranges::all_of(witnesses, is_readable) ||
         pointwise::where_live(witnesses, 1, grad, at::kBool).logical_and(grad.eq(0)).any().item<bool>();
}

// How the witnesses get through a node.
enum class Passage {
  kLost,
  kKept,     // in their places
  kResult,   // its result stands for them
  kProbed,   // it runs again on them, and so shows what it masks
  kByLines,  // an entry of a matrix product depends on one row and one column
  kBlind,
};

Passage passage_of(const Watch& watch, const Tensors& grads, c10::ArrayRef<Tensors> witnesses, const Tensors& results) {
  using enum Passage;
  if (watch.kind == NodeKind::kOpaque) return kBlind;
  if (watch.keeps_places) return kKept;
  const auto has_no_live_zero = [&] {
    return std::ranges::equal(grads, witnesses, [](auto& grad, auto& own) { return !may_have_live_zero(grad, own); });
  };
  const auto is_unsummed = [&](const Tensor& x) { return x.sym_sizes() == grads[0].sym_sizes(); };
  const bool only_masks = watch.weighs || (watch.kind == NodeKind::kMask && std::ranges::all_of(results, is_unsummed));
  if (watch.is_known && (std::ranges::none_of(results, may_have_zero) || (only_masks && has_no_live_zero())))
    return kResult;
  // A checkpoint hands out each saved tensor only once.
  if (!watch.may_be_hooked || !interpreter.has_unpack_hook(watch.node)) return kProbed;
  if (!watch.is_lasting) return kLost;
  if (!watch.may_vanish && has_no_live_zero()) return kResult;
  return multiplies_matrices(watch.node) ? kByLines : kBlind;
}

// A slope of 0 cannot stop a NaN, but must stop a product's probe. With equal entries, the weights 1 and -1 would too.
Tensor probe_for(const Watch& watch, const Tensors& witnesses, const Tensor& grad) {
  const Tensor live = pointwise::where_live(witnesses, watch.may_vanish ? math::kNan : 1, grad, grad.scalar_type());
  if (watch.may_vanish || watch.kind != NodeKind::kMatrixProduct) return live;
  const Tensor places = at::arange(grad.sym_numel(), at::TensorOptions(grad.device()).dtype(at::kFloat));
  return live.mul(places.cos().add(2).view_symint(grad.sym_sizes()).to(grad.scalar_type()));
}

// A loop cannot take witnesses into its steps. So if a gradient has a 0, it runs again on ones at the live
// entries, and each result is NaN where that one is not finite.
void probe_loop(const Derivative& derivative, const Tensors& grads, const Context& context,
                c10::function_ref<Tensors(uint32_t)> witnesses_of, Tensors& results) {
  if (!static_cast<const KernelOp&>(context.op).hides_source()) return;
  Tensors probes(grads.size());
  for (uint32_t k = 0; k < grads.size(); ++k) {
    const Tensors witnesses = is_usable(grads[k]) ? witnesses_of(k) : Tensors();
    if (!witnesses.empty() && has_entry(grads[k], kZero) != false)
      probes[k] = pointwise::where_live(witnesses, 1, grads[k], grads[k].scalar_type());
  }
  if (std::ranges::none_of(probes, &Tensor::defined)) return;
  const Tensors probed = derivative.backward(probes, context);
  for (size_t k = 0; k < results.size(); ++k) {
    if (results[k].defined() && probed[k].defined()) results[k] = results[k] + probed[k].detach() * 0;
  }
}

// With no witnesses, any 0 may be live, and a pole may follow any op.
struct Blind final : BackwardFilter {
  enum Role { kSource, kLength, kSaturating };
  explicit Blind(Role role) : role(role) {}

  Tensors backward(const Derivative& derivative, const Tensors& grads, Context& context) override {
    if (role == kSaturating) return safe_gradient(derivative, grads, context, /*may_be_exact=*/false);
    const Liveness liveness{
        role == kSource && grads[0].defined() ? Tensors{at::ones_like(grads[0], at::kBool)} : Tensors(),
        role == kLength};
    context.liveness = &liveness;
    Tensors results = derivative.backward(grads, context);
    probe_loop(
        derivative, grads, context, [&](uint32_t k) { return Tensors{at::ones_like(grads[k], at::kBool)}; }, results);
    return results;
  }

  const Role role;
};

}  // namespace

BackwardFilter* Watch::stand_in() {
  static Blind source(Blind::kSource), length(Blind::kLength), saturating(Blind::kSaturating);
  const bool may_be_live = singularity && singularity->sign != Singularity::kOrigin && precedes_vanishing && !is_length;
  return saturates ? &saturating : is_flat_at_zero ? &length : may_be_live ? &source : nullptr;
}

Tensors witnesses_in(const Flows& flows, uint32_t input) {
  Tensors all;
  for (const Flow& flow : flows) {
    for (const Tensor& witness : flow.witnesses) {
      if (flow.input == input && std::ranges::none_of(all, [&](const Tensor& x) { return x.is_same(witness); }))
        all.push_back(witness);
    }
  }
  return all.size() > kMostWitnesses ? Tensors{pointwise::where_live(all, 1, all[0], at::kBool)} : all;
}

void Watch::receive(Flow flow) {
  const std::lock_guard lock(mutex_);
  inflows_.push_back(std::move(flow));
}

Tensors Watch::witnesses_for(const Tensor& x) {
  if (precedes_unwatched(node)) return {at::ones_like(x, at::kBool)};
  const std::lock_guard lock(mutex_);
  Tensors all;
  for (const Flow& flow : inflows_) {
    if (flow.backward_pass == torch::autograd::get_current_graph_task_id()) add_blindly(flow.witnesses, x, all);
  }
  return all;
}

Flows Watch::take_inflows(c10::ArrayRef<Tensor> grads) {
  const int now = torch::autograd::get_current_graph_task_id();
  const std::lock_guard lock(mutex_);
  const auto taken = std::partition(inflows_.begin(), inflows_.end(), [=](const Flow& x) {
    return x.backward_pass != now && x.backward_pass != Flow::kNextPass;
  });
  Flows flows(std::make_move_iterator(taken), std::make_move_iterator(inflows_.end()));
  inflows_.erase(taken, inflows_.end());
  for (uint32_t input = 0; is_lasting && input < grads.size() && precedes_unwatched(node); ++input) {
    if (is_usable(grads[input]))
      flows.push_back({now, input, grads[input], {at::ones_like(grads[input], at::kBool)}, /*is_covered=*/true});
  }
  return flows;
}

void Watch::hand_on(const Tensors& grads, const Tensors& results, Flows inflows, Probe probe) {
  const auto is_wanted = [&](size_t k) {
    return producers[k] && producers[k]->wants_witnesses && k < results.size() && is_usable(results[k]) &&
           node.task_should_compute_output(k);
  };
  Tensors wanted;
  for (size_t k = 0; k < producers.size(); ++k) {
    if (is_wanted(k)) wanted.push_back(results[k]);
  }
  if (wanted.empty()) return;
  const at::NoGradGuard no_grad;

  c10::SmallVector<Tensors, 1> witnesses;
  bool is_covered = true, has_any = false;
  for (uint32_t input = 0; input < grads.size(); ++input) {
    Tensors& own = witnesses.emplace_back(is_usable(grads[input]) ? witnesses_in(inflows, input) : Tensors());
    const bool is_implied = !is_usable(grads[input]) || std::ranges::any_of(inflows, [&](const Flow& x) {
      return x.is_covered && x.gradient.is_same(grads[input]);
    });
    if (may_vanish && !is_implied) own.push_back(as_witness(grads[input]));
    is_covered &= may_vanish || is_implied, has_any |= !own.empty();
  }

  const Passage passage = has_any ? passage_of(*this, grads, witnesses, wanted) : Passage::kLost;
  Tensors probed;
  if (passage == Passage::kProbed) {
    Tensors probes(grads.size());
    for (size_t input = 0; input < grads.size(); ++input) {
      if (!witnesses[input].empty()) probes[input] = probe_for(*this, witnesses[input], grads[input]);
    }
    probed = probe(probes);
  }

  int depth = 0;
  for (const Flow& flow : inflows) depth = std::max(depth, flow.from ? flow.from->depth + 1 : 0);
  const auto visit = replay && depth < kMostDepth
                         ? std::make_shared<Visit>(Visit{*this, grads[0], std::move(inflows), depth})
                         : nullptr;
  for (size_t k = 0; k < producers.size(); ++k) {
    if (!is_wanted(k) || (!has_any && !visit)) continue;
    const Edge& edge = node.next_edge(k);
    Flow flow{torch::autograd::get_current_graph_task_id(), edge.input_nr, results[k], {}, is_covered, visit};
    if (passage == Passage::kBlind) {
      flow.witnesses = handed_blindly(grads, witnesses, results[k]), flow.is_covered = false;
    } else if (passage == Passage::kByLines && k + 2 >= producers.size()) {  // after the addend, if there is one
      for (const Tensor& witness : witnesses[0])
        flow.witnesses.push_back(witness.any(k + 1 == producers.size() ? -2 : -1, true).expand_as(results[k]));
    } else if (passage == Passage::kKept || passage == Passage::kByLines) {
      for (const Tensor& witness : witnesses[0]) flow.witnesses.push_back(for_edge(witness, edge));
    } else if (passage == Passage::kResult || (k < probed.size() && is_usable(probed[k]))) {
      flow.witnesses.push_back(for_edge(as_witness(passage == Passage::kResult ? results[k] : probed[k]), edge));
    }
    producers[k]->receive(std::move(flow));
  }
}

Tensors Watch::backward(const Derivative& derivative, const Tensors& grads, Context& context) {
  Flows inflows = take_inflows(grads);
  if (is_known || std::ranges::any_of(producers, [](const Watch* x) { return x && x->wants_witnesses; }))
    context.reusable_grad = nullptr;  // it may become a witness
  const Tensors witnesses = is_loud_at_origin || (singularity && singularity->sign != Singularity::kOrigin)
                                ? witnesses_in(inflows)
                                : Tensors();
  const Liveness liveness{is_length ? Tensors() : witnesses, is_flat_at_zero};
  if (!liveness.witnesses.empty() || is_flat_at_zero) context.liveness = &liveness;
  Tensors results =
      saturates ? safe_gradient(derivative, grads, context, may_be_exact) : derivative.backward(grads, context);
  const auto value = [&] {
    return static_cast<const KernelOp&>(context.op).call(Arguments(context.arguments).vec())[0];
  };
  if (is_hypot) results = with_curvature_at_origin(std::move(results), grads[0], context, value, times_entries);
  context.liveness = nullptr;
  probe_loop(derivative, grads, context, [&](uint32_t k) { return witnesses_in(inflows, k); }, results);
  if (is_length && is_loud_at_origin && !witnesses.empty()) {
    const Tensor lengths = context.outputs[0].defined() ? context.outputs[0] : value();
    tell_squares(node.next_edge(0), live_origins(lengths, grads[0], witnesses));
  } else if (is_length && replay && !witnesses.empty()) {
    results[0] = with_limit_at_origin(std::move(results[0]), grads[0], replay->value, witnesses);
  } else if (singularity && replay && !witnesses.empty()) {
    take_limits({*this, grads[0], inflows, 0}, witnesses, results);
  }
  for (const Tensor& of_root : witnesses_in(inflows, Flow::kOrigins))
    results = loud_at(of_root.to(grads[0].scalar_type()), std::move(results), context, times_entries);
  // The last operand of a rescue is the formula as written, whose slope is not finite there.
  if (const Tensors live = origins.defined() ? witnesses_in(inflows) : Tensors();
      !live.empty() && results.back().defined()) {
    const Tensor is_live = pointwise::where_live(live, 1, grads[0], at::kBool);
    results.back() = results.back().masked_fill(is_live.logical_and(origins).logical_and(grads[0].eq(0)), math::kNan);
  }
  hand_on(grads, results, std::move(inflows),
          [&](const Tensors& probes) { return derivative.backward(probes, context); });
  return results;
}

void Watch::after(const variable_list& grads, variable_list& results) {
  Flows inflows = take_inflows(grads);
  if (lacks_zero_rule && is_usable(grads[0])) {
    Tensor is_masked = grads[0].eq(0);
    for (const Tensor& witness : witnesses_in(inflows)) is_masked = is_masked.logical_and(witness.logical_not());
    for (Tensor& result : results) {
      if (is_usable(result) && (is_masked.dim() == 0 || result.sym_sizes() == is_masked.sym_sizes()))
        result = at::where(is_masked.logical_and(result.isnan()), 0, result);
    }
  }
  hand_on(Tensors(grads.begin(), grads.end()), Tensors(results.begin(), results.end()), std::move(inflows),
          [&](const Tensors& probes) {
            const variable_list probed = node(variable_list(probes.begin(), probes.end()));
            return Tensors(probed.begin(), probed.end());
          });
}

}  // namespace gradops::ops::singular
