#include "ops/singular/lengths.h"

#include <torch/csrc/autograd/autograd.h>

#include "ops/autograd/modes.h"
#include "ops/singular/node_kinds.h"
#include "ops/singular/peek.h"

namespace gradops::ops::singular {
namespace at_origin {

using torch::autograd::variable_list;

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
    // A function that is even in one length has no mixed derivatives there, so one pass gives each its own.
    const Tensor curvatures = torch::autograd::grad({grad}, {length}, {origins}, /*retain_graph=*/true,
                                                    /*create_graph=*/false, /*allow_unused=*/true)[0];
    if (!curvatures.defined()) return results;
    const Tensors added = times_curvature(curvatures.masked_fill(origins.eq(0), 0), given);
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

}  // namespace at_origin

Tensors with_curvature_at_origin(Tensors gradients, const Tensor& grad, const Context& context,
                                 c10::function_ref<Tensor()> lengths, TimesCurvature times_curvature) {
  using torch::autograd::impl::gradient_edge, torch::autograd::impl::set_gradient_edge;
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
  node->grad = grad, node->origins = origins, node->length = origins.detach();
  node->times_curvature = std::move(times_curvature);
  set_gradient_edge(node->length, {running, 0});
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
