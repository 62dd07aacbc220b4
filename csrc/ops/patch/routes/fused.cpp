#include "ops/patch/routes/fused.h"

#include <ATen/ops/empty_like.h>
#include <ATen/ops/scalar_tensor.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/saved_variable.h>

#include "ops/autograd/levels.h"
#include "ops/autograd/modes.h"
#include "ops/autograd/node_pointer.h"

namespace gradops::ops::patch {
namespace fused {

// An alias of each input keeps apart two that are the same tensor, or of which one comes from the other.
Tensors differentiate_again(const Unfused& formula, variable_list inputs, const variable_list& grads,
                            const BitMask& wanted) {
  const bool is_recorded = at::GradMode::is_enabled();
  const at::AutoGradMode with_grad(true);
  variable_list leaves, roots, weights;
  for (size_t k = 0; k < inputs.size(); ++k) {
    if (wanted[k]) leaves.push_back(inputs[k] = inputs[k].alias());
  }
  const Tensors outputs = formula.outputs(inputs);
  for (size_t k = 0; k < outputs.size(); ++k) {
    if (grads[k].defined() && outputs[k].requires_grad())
      roots.push_back(outputs[k]), weights.push_back(grads[k].to(outputs[k].dtype()));
  }
  Tensors results(inputs.size());
  if (roots.empty()) return results;
  const variable_list found =
      torch::autograd::grad(roots, leaves, weights, is_recorded, is_recorded, /*allow_unused=*/true);
  for (size_t k = 0, next = 0; k < inputs.size(); ++k) {
    if (wanted[k]) results[k] = found[next++];
  }
  return results;
}

// Its first edges lead to torch's outputs, and the others around torch's op to the inputs.
class Fork final : public torch::autograd::Node {
 public:
  Fork(Unfused formula, c10::ArrayRef<Tensor> outputs, const variable_list& inputs) : formula_(std::move(formula)) {
    for (const Tensor& y : outputs) add_next_edge(torch::autograd::impl::gradient_edge(y));
    for (const Tensor& x : inputs) {
      add_next_edge(x.defined() ? torch::autograd::impl::gradient_edge(x) : torch::autograd::Edge());
      saved_.emplace_back(x, /*is_output=*/false);
    }
  }

  std::string name() const override { return formula_.node_name; }
  void release_variables() override {
    const std::lock_guard lock(mutex_);
    for (auto& saved : saved_) saved.reset_data();
  }
  // Compiled autograd takes no second derivative.
  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs&) const override {}
  variable_list apply_with_saved(const variable_list& grads, torch::dynamo::autograd::SwapSavedVariables&) override {
    return to_torch(grads);
  }

 private:
  variable_list to_torch(variable_list grads) const { return grads.resize(num_outputs()), grads; }

  variable_list apply(variable_list&& grads) override {
    const auto has_own_tangent = [](const Tensor& grad) { return grad.defined() && has_tangent(grad); };
    BitMask wanted;
    for (size_t k = 0; k < saved_.size(); ++k) {
      if (task_should_compute_output(grads.size() + k)) wanted.set(k);
    }
    if ((!at::GradMode::is_enabled() && std::ranges::none_of(grads, has_own_tangent)) || wanted.end() == 0 ||
        std::ranges::none_of(grads, &Tensor::defined))
      return to_torch(std::move(grads));
    variable_list inputs, results(grads.size());
    {
      const std::lock_guard lock(mutex_);
      for (const auto& saved : saved_) inputs.push_back(saved.unpack());
    }
    const FullPrecision guard;
    const Tensors found = formula_.gradients ? formula_.gradients(inputs, grads, wanted)
                                             : differentiate_again(formula_, inputs, grads, wanted);
    for (size_t k = 0; k < inputs.size(); ++k) results.push_back(wanted[k] ? found[k] : Tensor());
    return results;
  }

  const Unfused formula_;
  c10::SmallVector<torch::autograd::SavedVariable, 3> saved_;
};

}  // namespace fused

Tensors with_all_derivatives(const Request& r, variable_list inputs,
                             c10::function_ref<Tensors(const variable_list&)> stock, Unfused formula) {
  uint64_t levels = 0;
  for (const Tensor& x : inputs) levels |= r.is_ordinary && x.defined() ? 3 * has_tangent(x) : levels_of(x) >> 1;
  if (std::popcount(levels) > 1) {
    variable_list constants;
    for (const Tensor& x : inputs) constants.push_back(x.defined() ? x.detach() : x);
    Tensors outputs = stock(constants);  // for its checks, its layout, its other outputs and its running statistics
    const Tensors results = formula.outputs(inputs);
    for (size_t k = 0; k < results.size(); ++k) {
      const bool fits = results[k].dtype() == outputs[k].dtype() && results[k].strides() == outputs[k].strides() &&
                        !results[k].is_view();
      outputs[k] = fits ? results[k] : at::empty_like(outputs[k]).copy_(results[k]);
    }
    return outputs;
  }
  // torch.func records every backward pass, so one of its own would never get torch's kernel.
  if (is_within_transform()) return declined();
  Tensors outputs = stock(inputs);
  const size_t count = formula.count;
  if (!outputs[0].requires_grad()) return outputs;
  const auto fork = make_node<fused::Fork>(std::move(formula), c10::ArrayRef<Tensor>(outputs).slice(0, count), inputs);
  for (size_t k = 0; k < count; ++k) {
    if (outputs[k].is_view()) outputs[k] = outputs[k].detach();  // which shares the version that torch's node checks
    torch::autograd::impl::set_gradient_edge(outputs[k], {fork, fork->add_input_metadata(outputs[k])});
  }
  return outputs;
}

bool is_any_batched(const variable_list& inputs) {
  return is_within_transform() &&
         std::ranges::any_of(inputs, [](const Tensor& x) { return levels_of(x) & kIsBatched; });
}

Tensors call_with(const Request& r, std::initializer_list<std::pair<const char*, Tensor>> tensors) {
  Stack stack = r.arguments.vec();
  for (const auto& [name, x] : tensors) {
    if (const std::optional<int> place = r.route.aten.schema().argumentIndexWithName(name); place && x.defined())
      stack[*place] = x;
  }
  r.route.aten.callBoxed(stack);
  Tensors outputs;
  for (const IValue& y : stack)
    outputs.push_back(y.isTensor() ? y.toTensor() : at::scalar_tensor(y.toInt(), at::kLong));
  return outputs;
}

}  // namespace gradops::ops::patch
