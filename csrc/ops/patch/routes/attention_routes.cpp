// Gives torch's fused attention the derivatives that it lacks. A first-order backward pass still runs torch's kernel.
// Any other derivative comes from the unfused formula, whose ops are differentiable to any order.
#include <ATen/SDPBackend.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/_fused_sdp_choice.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <ATen/ops/where.h>
#include <torch/csrc/autograd/custom_function.h>

#include "ops/core/registration.h"
#include "ops/patch/routes/route.h"
#include "ops/rows/along.h"

namespace gradops::ops::patch {
namespace {

using torch::autograd::AutogradContext, torch::autograd::variable_list;

// Unfused attention, in opmath. Several query heads may share one key and value head (grouped-query attention).
class AttentionFormula {
 public:
  AttentionFormula(const variable_list& given, bool is_causal, double scale)
      : given_(given),
        scale_(scale),
        query_(rows::to_opmath(given[0]).tensor()),
        key_(for_each_head(given[1])),
        value_(for_each_head(given[2])) {
    scores_ = (query_ * scale).matmul(key_.mT());
    if (given[3].defined()) scores_ = scores_ + given[3];
    if (!is_causal) return;
    const Tensor is_later = scores_.new_ones_symint(scores_.sym_sizes().slice(scores_.dim() - 2), at::kBool).triu(1);
    scores_ = scores_.masked_fill(is_later, -math::kInfinity);
  }

  Tensor result() const { return softmax().matmul(value_); }

  variable_list gradients(const Tensor& given_grad) const {
    const Tensor grad = rows::to_opmath(given_grad).tensor(), p = softmax();
    const rows::Expression shares(p), by_shares(grad.matmul(value_.mT()));
    const Tensor by_scores = chain(rows::Along(-1).centred(by_shares, shares), shares).tensor();
    return {by_scores.matmul(key_) * scale_, of_heads(by_scores.mT().matmul(query_) * scale_, 1),
            of_heads(p.mT().matmul(grad), 2), given_[3].defined() && given_[3].requires_grad() ? by_scores : Tensor()};
  }

 private:
  Tensor softmax() const { return rows::op_named("softmax").call({scores_, std::vector<int64_t>{-1}, true})[0]; }
  int64_t repeats(const Tensor& x) const { return given_[0].size(-3) / x.size(-3); }
  Tensor for_each_head(const Tensor& x) const {
    return repeats(x) > 1 ? rows::to_opmath(x).tensor().repeat_interleave(repeats(x), -3) : rows::to_opmath(x).tensor();
  }
  Tensor of_heads(const Tensor& gradient, size_t k) const {
    const int64_t count = repeats(given_[k]);
    return count > 1 ? gradient.reshape({gradient.size(0), -1, count, gradient.size(2), gradient.size(3)}).sum(2)
                     : gradient;
  }

  const variable_list given_;  // the query, key, value and mask
  const double scale_;
  const Tensor query_, key_, value_;
  Tensor scores_;
};

// Wraps torch's output. Passes the gradient on to torch's node, unless the backward pass is itself recorded.
struct GradopsAttention : torch::autograd::Function<GradopsAttention> {
  static constexpr bool is_traceable = true;

  static Tensor forward(AutogradContext* context, const Tensor& result, const Tensor& query, const Tensor& key,
                        const Tensor& value, const std::optional<Tensor>& mask, bool is_causal, double scale) {
    context->save_for_backward({query, key, value, mask.value_or(Tensor())});
    context->saved_data["is_causal"] = is_causal;
    context->saved_data["scale"] = scale;
    return result.detach();  // shares the version, which torch's node checks
  }

  static variable_list backward(AutogradContext* context, variable_list grads) {
    variable_list results(7);
    if (!at::GradMode::is_enabled()) {
      results[0] = grads[0];
      return results;
    }
    const FullPrecision guard;
    const AttentionFormula formula(context->get_saved_variables(), context->saved_data["is_causal"].toBool(),
                                   context->saved_data["scale"].toDouble());
    std::ranges::copy(formula.gradients(grads[0]), results.begin() + 1);
    return results;
  }
};

// Where the formula is used, torch's node still runs, with no gradient. cuDNN's then returns uninitialised memory.
struct NothingFromNothing : torch::autograd::FunctionPostHook {
  variable_list operator()(const variable_list& results, const variable_list& grads) override {
    return std::ranges::any_of(grads, &Tensor::defined) ? results : variable_list(results.size());
  }
  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs&) const override {}  // it creates no graph
};

// Adds that hook to the fused kernel's node, skipping any views and casts that follow it.
void guard_node_of(const Tensor& result) {
  torch::autograd::Node* node = result.grad_fn().get();
  while (node && node->num_outputs() == 1) node = node->next_edge(0).function.get();
  if (node) node->add_post_hook(std::make_unique<NothingFromNothing>());
}

std::optional<c10::OperatorHandle> levels_op;

// A mask with two bits for autograd and two for each torch.func transform: one set if x needs a gradient, both if it
// has a tangent. It takes an op to see through torch.func's wrappers: its autograd kernel runs once per level.
int64_t levels_of(const Tensor& x) {
  if (!x.defined()) return 0;
  Stack stack{x};
  levels_op->callBoxed(stack);
  return stack[0].toInt();
}

void define_levels(torch::Library& library) {
  using enum c10::DispatchKey;
  levels_op = declare(library, "_levels_of(Tensor x) -> int");
  const auto implement = [&](c10::DispatchKey key, int64_t (*levels)(const Tensor&)) {
    library.impl("_levels_of", boxed(key, [levels](c10::DispatchKeySet, Stack& stack) {
                   stack.back() = levels(stack.back().toTensor());
                 }));
  };
  implement(CompositeExplicitAutograd, [](const Tensor&) -> int64_t { return 0; });
  implement(Autograd, [](const Tensor& x) {
    const int own = x.defined() ? is_recorded(x) | 3 * has_tangent(x) : 0;
    const at::AutoDispatchBelowADInplaceOrView guard;
    return own | (is_within_transform() ? levels_of(x) << 2 : 0);
  });
  implement(FuncTorchBatched, [](const Tensor& x) {
    const c10::impl::ExcludeDispatchKeyGuard below_vmap(FuncTorchBatched);
    const auto* batched = at::functorch::maybeGetBatchedImpl(x);
    return levels_of(batched ? batched->value() : x);
  });
}

std::optional<Tensor> if_defined(const Tensor& x) { return x.defined() ? std::optional(x) : std::nullopt; }

// `stock` runs torch's op on a query, key, value and mask.
Tensors with_derivatives(const Request& r, const Tensor& mask, c10::function_ref<Tensors(const variable_list&)> stock) {
  variable_list given{r.tensor(0), r.tensor(1), r.tensor(2), mask};
  if (r.find("dropout_p").toDouble() != 0 || given[0].dim() != 4 || given[1].numel() == 0 || given[2].numel() == 0)
    return declined();
  const bool is_causal = r.find("is_causal").toBool();
  const double scale = r.find("scale").toOptional<double>().value_or(1 / std::sqrt(given[0].size(-1)));
  uint64_t levels = 0;
  for (const Tensor& x : given) levels |= r.is_ordinary && x.defined() ? 3 * has_tangent(x) : levels_of(x);
  if (std::popcount(levels) > 1) {
    const Tensor result = AttentionFormula(given, is_causal, scale).result();
    for (Tensor& x : given) x = x.defined() ? x.detach() : x;
    Tensors outputs = stock(given);  // for its checks, its layout and its other outputs
    outputs[0] = at::empty_like(outputs[0]).copy_(result);
    return outputs;
  }
  if (!r.is_ordinary) return declined();
  Tensors outputs = stock(given);
  guard_node_of(outputs[0]);
  outputs[0] = GradopsAttention::apply(outputs[0], given[0], given[1], given[2], if_defined(mask), is_causal, scale);
  return outputs;
}

std::optional<size_t> place_of_mask(const Request& r) {
  const std::optional<int> place = r.route.aten.schema().argumentIndexWithName("attn_mask");
  return place ? place : r.route.aten.schema().argumentIndexWithName("attn_bias");
}
Tensor attention_mask(const Request& r) {
  return place_of_mask(r) ? r.arguments[*place_of_mask(r)].toOptional<Tensor>().value_or(Tensor()) : Tensor();
}
bool is_compiled(const Request& r) { return r.tensor(0).key_set().has(c10::DispatchKey::Python) || r.is_traced; }

Tensors attention(const Request& r) {
  if (is_compiled(r) || r.tensor(0).numel() == 0 || r.tensor(1).numel() == 0 || r.tensor(2).numel() == 0)
    return declined();
  const bool is_causal = r.find("is_causal").toBool(), shares_heads = r.find("enable_gqa").toBool();
  const double dropout = r.find("dropout_p").toDouble();
  const std::optional<double> scale = r.find("scale").toOptional<double>();
  Tensor mask = attention_mask(r);
  const int64_t choice = at::_fused_sdp_choice(r.tensor(0), r.tensor(1), r.tensor(2), if_defined(mask), dropout,
                                               is_causal, scale, shares_heads);
  if (choice == static_cast<int64_t>(at::SDPBackend::math)) return declined();
  if (mask.defined() && mask.scalar_type() == at::kBool) {  // as torch would, so that both nodes save the same tensor
    mask = at::where(mask, 0, at::scalar_tensor(-math::kInfinity, r.tensor(0).options()));
  }
  return with_derivatives(r, mask, [&](const variable_list& x) -> Tensors {
    return {
        at::scaled_dot_product_attention(x[0], x[1], x[2], if_defined(x[3]), dropout, is_causal, scale, shares_heads)};
  });
}

// Under vmap a fused kernel is chosen before an outer derivative sees the call, so those kernels need routes too.
Tensors attention_within_vmap(const Request& r) {
  if (is_compiled(r) || r.tensor(0).dim() != 4 || r.tensor(1).dim() != 4) return declined();
  // CUDA's flash attention, which takes no mask, aligns the causal one with the last row, and not with the first.
  if (!place_of_mask(r) && r.find("is_causal").toBool() && r.tensor(0).size(2) != r.tensor(1).size(2))
    return declined();
  return with_derivatives(r, attention_mask(r), [&](const variable_list& x) {
    Stack stack = r.arguments.vec();
    std::copy_n(x.begin(), 3, stack.begin());
    if (place_of_mask(r)) stack[*place_of_mask(r)] = if_defined(x[3]);
    r.route.aten.callBoxed(stack);
    Tensors outputs;
    for (const IValue& y : stack)
      outputs.push_back(y.isTensor() ? y.toTensor() : at::scalar_tensor(y.toInt(), at::kLong));
    return outputs;
  });
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(gradops, library) { define_levels(library); }

void add_attention_routes(Table& table) {
  table.add({"scaled_dot_product_attention"}, {"scaled_dot_product_attention"}, attention, Changes::kGradients);
  table.add_more({"_scaled_dot_product_flash_attention_for_cpu", "_scaled_dot_product_flash_attention",
                  "_scaled_dot_product_efficient_attention", "_scaled_dot_product_cudnn_attention"},
                 attention_within_vmap, Changes::kGradients);
}

}  // namespace gradops::ops::patch
