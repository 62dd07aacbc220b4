#include "ops/singular/lengths.h"

#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/graph_task.h>

#include "ops/autograd/modes.h"
#include "ops/pointwise/live.h"
#include "ops/singular/limit.h"
#include "ops/singular/peek.h"

namespace gradops::ops::singular {
namespace at_origin {

using torch::autograd::variable_list;

// The derivative of the gradient that a length gets, in that length, or undefined. A function that is even in one
// length has no mixed derivatives at the origin, so one pass gives each entry its own.
Tensor curvatures_at(const Tensor& origins, const Tensor& grad, const Tensor& length) {
  const Tensor all = torch::autograd::grad({grad}, {length}, {origins}, /*retain_graph=*/true,
                                           /*create_graph=*/false, /*allow_unused=*/true)[0];
  return all.defined() ? all.masked_fill(origins.eq(0), 0) : all;
}

// A tensor with the history of the running node's result.
Tensor running_length(const Tensor& like) {
  const Tensor length = like.detach();
  return torch::autograd::impl::set_gradient_edge(length, {torch::autograd::get_current_node(), 0}), length;
}

// Its edges lead to the gradients, to the operands, and to `grad`, whose history therefore outlasts this node's turn.
class Curvature final : public Node {
 public:
  Tensor grad, origins;
  Tensor length;  // only its history counts
  TimesCurvature times_curvature;

  std::string name() const override { return "GradopsLengthBackward"; }
  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs&) const override {}
  variable_list apply_with_saved(const variable_list& changes, torch::dynamo::autograd::SwapSavedVariables&) override {
    return passed_on(changes);
  }

 private:
  variable_list passed_on(variable_list changes) const { return changes.resize(num_outputs()), changes; }

  variable_list apply(variable_list&& changes) override {
    variable_list results = passed_on(changes);
    const Tensors given(changes.begin(), changes.end());
    if (!matters(given)) return results;
    const Tensor curvatures = curvatures_at(origins, grad, length);
    if (!curvatures.defined()) return results;
    const Tensors added = times_curvature(curvatures, given);
    for (size_t k = 0; k < changes.size(); ++k) {
      if (task_should_compute_output(changes.size() + k)) results[changes.size() + k] = added[k];
    }
    return results;
  }

  // The diagonal of a distance matrix never changes, and is spared that pass. A change of 0 may yet be differentiated.
  bool matters(const Tensors& changes) const {
    if (std::ranges::any_of(changes, [](const Tensor& x) { return x.defined() && is_recorded(x); })) return true;
    const at::NoGradGuard no_grad;
    return std::ranges::any_of(changes, &Tensor::defined) &&
           std::ranges::any_of(times_curvature(origins, changes), [](const Tensor& x) {
             return x.defined() && (!is_readable(x) || x.any().item<bool>());
           });
  }
};

// No length stands for a smooth factor.
std::optional<PowerOfLength> power_of(const Watch* factor) {
  const auto wants_witnesses = [](const Watch* x) { return x && x->wants_witnesses; };
  if (!wants_witnesses(factor)) return PowerOfLength();
  if (factor->is_loud_at_origin && std::ranges::none_of(factor->producers, wants_witnesses))
    return PowerOfLength{factor, 1};
  if (factor->power.length) return factor->power;
  // What has been moved counts as another length.
  const bool only_moves =
      (factor->kind == NodeKind::kCopy || factor->kind == NodeKind::kMove) && factor->producers.size() == 1;
  const std::optional<PowerOfLength> moved = only_moves ? power_of(factor->producers[0]) : std::nullopt;
  return moved && moved->length ? std::optional(PowerOfLength{factor, moved->exponent}) : std::nullopt;
}

}  // namespace at_origin

void note_power(Watch& watch, const pointwise::Rule& rule, Arguments arguments) {
  if (!watch.is_known || watch.is_lasting || watch.singularity) return;
  static const pointwise::Rule &pow = graph::rule_named("pow"), &neg = graph::rule_named("neg");
  const bool is_power = &rule == &pow && (arguments[1].isDouble() || arguments[1].isInt());
  const bool is_scaled = &rule == &neg || (watch.kind == NodeKind::kQuotient && !watch.may_vanish);
  if (!is_power && !is_scaled && watch.kind != NodeKind::kProduct && watch.kind != NodeKind::kSquare) return;
  PowerOfLength product;
  for (const Watch* producer : watch.producers) {
    const std::optional<PowerOfLength> factor = at_origin::power_of(producer);
    if (!factor || (factor->length && product.length && factor->length != product.length)) return;
    if (factor->length) product = {factor->length, product.exponent + factor->exponent};
  }
  product.exponent *= is_power ? arguments[1].toScalar().toDouble() : watch.kind == NodeKind::kSquare ? 2 : 1;
  watch.power = product;
  if (product.exponent > 2) watch.may_vanish = watch.wants_witnesses = false, watch.reach = 0;
}

void keep_power(const Tensor& rescued, const Tensor& written) {
  Watch *to = watch_of(rescued.grad_fn().get()), *from = watch_of(written.grad_fn().get());
  if (to && from) to->power = from->power;
}

Tensors times_entries(const Tensor& curvatures, const Tensors& changes) {
  Tensors results;
  for (const Tensor& x : changes) results.push_back(x.defined() ? curvatures.mul(x) : x);
  return results;
}

Tensor live_origins(const Tensor& lengths, const Tensor& grad, const Tensors& witnesses) {
  return pointwise::where_live(witnesses, 1, grad, grad.scalar_type())
      .detach()
      .mul(lengths.eq(0).logical_and(grad.eq(0)));
}

// The diagonal of a distance matrix never leaves the origin. The zero rule spares it, in both modes.
Tensors loud_at(const Tensor& origins, Tensors gradients, const Context& context,
                const TimesCurvature& times_curvature) {
  Tensors operands;
  for (const IValue& x : Arguments(context.arguments).slice(0, gradients.size()))
    operands.push_back(x.isTensor() ? x.toTensor() : Tensor());
  Tensors zeros = times_curvature(origins, operands);
  for (Tensor& x : zeros)
    x = x.defined() ? (*pointwise::GraphOp::of_text("v1 t; custom 0 $0 nan; return $1"))({x})[0] : x;
  zeros = times_curvature(origins, zeros);
  for (size_t k = 0; k < gradients.size(); ++k) {
    if (gradients[k].defined() && zeros[k].defined())
      gradients[k] = gradients[k].add(zeros[k].sum_to_size_symint(gradients[k].sym_sizes()));
  }
  return gradients;
}

void tell_squares(const Edge& edge, const Tensor& origins) {
  Node& node = *edge.function;
  const Tensor own = origins.sum_to_size_symint(node.input_metadata(edge.input_nr).shape_as_dim_vector());
  if (is_square(node)) {
    if (as_ours(node))
      watch_for(node).receive({torch::autograd::get_current_graph_task_id(), Flow::kOrigins, {}, {own}, false});
    return;
  }
  const NodeKind kind = kind_of(node);
  if (kind == NodeKind::kOpaque || kind > NodeKind::kQuotient || kind == NodeKind::kPick || node.num_inputs() > 1)
    return;
  const bool moves = kind == NodeKind::kMove && !as_ours(node);
  const variable_list moved = moves ? node({own}) : variable_list(node.num_outputs(), own);
  for (size_t k = 0; k < moved.size(); ++k) {
    if (node.next_edge(k).is_valid() && moved[k].defined()) tell_squares(node.next_edge(k), moved[k]);
  }
}

Tensor with_limit_at_origin(Tensor gradient, const Tensor& grad, const Tensor& lengths, const Tensors& witnesses) {
  if (!is_recorded(grad) || !is_readable(grad) || !gradient.defined() || !has_memory(lengths) ||
      !torch::autograd::get_current_graph_task_keep_graph() || !std::ranges::all_of(witnesses, is_readable))
    return gradient;
  Tensor values;
  {
    const at::NoGradGuard no_grad;
    const Tensor origins = live_origins(lengths, grad, witnesses);
    if (!*has_entry(origins, kNotZero)) return gradient;
    const Tensor curvatures = at_origin::curvatures_at(origins, grad, at_origin::running_length(origins));
    if (!curvatures.defined()) return gradient;
    // The first derivative multiplies it by a difference of 0, and must stay 0.
    values = gradient.add(curvatures.nan_to_num(0, 0, 0), 0.5);
  }
  return with_values(gradient, values);
}

Tensors with_curvature_at_origin(Tensors gradients, const Tensor& grad, const Context& context,
                                 c10::function_ref<Tensor()> lengths, TimesCurvature times_curvature) {
  using torch::autograd::impl::gradient_edge, torch::autograd::impl::set_gradient_edge;
  if (context.liveness && !context.liveness->witnesses.empty())
    return loud_at(live_origins(lengths(), grad, context.liveness->witnesses), std::move(gradients), context,
                   times_curvature);
  if (!is_recorded(grad) || !context.shape_of || !is_readable(grad) || !*has_entry(grad, kZero)) return gradients;
  const auto is_usual = [](const Tensor& x) { return !x.defined() || (is_readable(x) && !has_tangent(x)); };
  if (!std::ranges::all_of(gradients, is_usual)) return gradients;
  Tensor origins;
  {
    const at::NoGradGuard no_grad;
    origins = lengths().eq(0).logical_and(grad.eq(0)).to(grad.scalar_type());
    if (!*has_entry(origins, kNotZero)) return gradients;
  }
  const auto running = torch::autograd::get_current_node();
  const auto node = make_node<at_origin::Curvature>();
  node->grad = grad, node->origins = origins, node->length = at_origin::running_length(origins);
  node->times_curvature = std::move(times_curvature);
  for (const Tensor& x : gradients) node->add_next_edge(x.defined() ? gradient_edge(x) : Edge());
  for (size_t k = 0; k < gradients.size(); ++k) node->add_next_edge(running->next_edge(k));
  node->add_next_edge(gradient_edge(grad));
  for (Tensor& x : gradients) {
    if (x.defined()) {
      x = x.detach(), set_gradient_edge(x, {node, node->add_input_metadata(x)});
    } else {
      node->add_input_metadata(Node::undefined_input());
    }
  }
  return gradients;
}

}  // namespace gradops::ops::singular
