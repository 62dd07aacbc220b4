// The backward pass: each Watch hands witnesses back, and a source uses them.
#include <ATen/ops/any.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/where.h>
#include <torch/csrc/autograd/graph_task.h>

#include <ranges>
#include <unordered_set>

#include "ops/autograd/modes.h"
#include "ops/pointwise/live.h"
#include "ops/singular/lengths.h"
#include "ops/singular/limit.h"
#include "ops/singular/peek.h"
#include "ops/singular/poles.h"

namespace gradops::ops::singular {
namespace {

// They bound the operands of a source's kernel, and the gradients that wait for a limit.
constexpr size_t kMostWitnesses = 6;
constexpr int kMostDepth = 24;

bool is_usable(const Tensor& grad) {
  return grad.defined() && is_dense(grad) && !grad.is_nested() && !grad._is_zerotensor();
}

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

// A custom Function cannot run again to show what it masks. An entry that it has passed on in another tensor may have
// met a vanishing slope, and in a tensor of another shape may have gone anywhere.
Tensors through_function(const Tensors& grads, c10::ArrayRef<Tensors> witnesses, const Tensor& result) {
  const auto same = std::ranges::find_if(grads, [&](const Tensor& x) { return x.is_same(result); });
  if (same != grads.end()) return witnesses[same - grads.begin()];
  Tensors all;
  for (size_t input = 0; input < grads.size(); ++input) {
    for (const Tensor& x : witnesses[input])
      all.push_back((x.sym_sizes() == result.sym_sizes() ? x : x.any().expand_as(result)).to(result.device()));
  }
  return all;
}

// A Function gets its Watch from an op that follows it, and has none if gradops saw no such op.
bool precedes_unwatched_function(const Node& node) {
  const int now = torch::autograd::get_current_graph_task_id();
  thread_local std::pair<int, std::unordered_set<const Node*>> known{-1, {}};
  if (now < 0) return false;
  if (std::exchange(known.first, now) != now) {
    known.second.clear();
    for (const Node* other : *torch::autograd::get_current_graph_task_nodes_in_graph()) {
      if (kind_of(*other) != NodeKind::kOpaque || watch_of(other)) continue;
      for (const Edge& edge : other->next_edges()) known.second.insert(edge.function.get());
    }
  }
  return known.second.contains(&node);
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

Tensors with_curvature_of_hypot(Tensors results, const Tensor& grad, const Context& context) {
  return with_curvature_at_origin(
      std::move(results), grad, context,
      [&] { return static_cast<const KernelOp&>(context.op).call(Arguments(context.arguments).vec())[0]; },
      [](const Tensor& curvatures, Tensors changes) {
        for (Tensor& x : changes) x = x.defined() ? curvatures.mul(x) : x;
        return changes;
      });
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

Flows Watch::take_inflows(c10::ArrayRef<Tensor> grads) {
  const int now = torch::autograd::get_current_graph_task_id();
  const std::lock_guard lock(mutex_);
  const auto taken =
      std::partition(inflows_.begin(), inflows_.end(), [=](const Flow& x) { return x.backward_pass != now; });
  Flows flows(std::make_move_iterator(taken), std::make_move_iterator(inflows_.end()));
  inflows_.erase(taken, inflows_.end());
  for (uint32_t input = 0; is_lasting && input < grads.size() && precedes_unwatched_function(node); ++input) {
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
  if (std::ranges::none_of(std::views::iota(size_t{0}, producers.size()), is_wanted)) return;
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

  // Any other node shows what it masks by running again. A slope of 0 cannot stop a NaN, but must stop a product's
  // probe.
  Tensors probed;
  if (has_any && !keeps_places && kind != NodeKind::kOpaque) {
    Tensors probes(grads.size());
    for (size_t input = 0; input < grads.size(); ++input) {
      if (witnesses[input].empty()) continue;
      probes[input] = pointwise::where_live(witnesses[input], may_vanish ? math::kNan : 1, grads[input],
                                            grads[input].scalar_type());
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
    if (kind == NodeKind::kOpaque) {
      flow.witnesses = through_function(grads, witnesses, results[k]), flow.is_covered = false;
    } else if (keeps_places) {
      for (const Tensor& witness : witnesses[0]) flow.witnesses.push_back(for_edge(witness, edge));
    } else if (k < probed.size() && is_usable(probed[k])) {
      flow.witnesses.push_back(for_edge(as_witness(probed[k]), edge));
    }
    const std::lock_guard lock(producers[k]->mutex_);
    producers[k]->inflows_.push_back(std::move(flow));
  }
}

Tensors Watch::backward(const Derivative& derivative, const Tensors& grads, Context& context) {
  Flows inflows = take_inflows(grads);
  if (is_known || std::ranges::any_of(producers, [](const Watch* x) { return x && x->wants_witnesses; }))
    context.reusable_grad = nullptr;  // it may become a witness
  const Tensors witnesses =
      singularity && singularity->sign != Singularity::kOrigin ? witnesses_in(inflows) : Tensors();
  const Liveness liveness{is_length ? Tensors() : witnesses, is_flat_at_zero};
  if (!liveness.witnesses.empty() || is_flat_at_zero) context.liveness = &liveness;
  Tensors results =
      saturates ? safe_gradient(derivative, grads, context, may_be_exact) : derivative.backward(grads, context);
  context.liveness = nullptr;
  probe_loop(derivative, grads, context, [&](uint32_t k) { return witnesses_in(inflows, k); }, results);
  if (replay && !witnesses.empty()) take_limits({*this, grads[0], inflows, 0}, witnesses, results);
  if (is_hypot) results = with_curvature_of_hypot(std::move(results), grads[0], context);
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
