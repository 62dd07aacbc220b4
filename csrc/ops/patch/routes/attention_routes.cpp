// The routes of fused attention, which has no second derivative and no forward mode in torch.
#include <ATen/SDPBackend.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/_fused_sdp_choice.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <ATen/ops/where.h>

#include "ops/patch/routes/fused.h"
#include "ops/rows/along.h"

namespace gradops::ops::patch {
namespace {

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

  Tensors gradients(const Tensor& given_grad) const {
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

std::optional<Tensor> if_defined(const Tensor& x) { return x.defined() ? std::optional(x) : std::nullopt; }

// `stock` runs torch's op on a query, key, value and mask.
Tensors with_derivatives(const Request& r, const Tensor& mask, c10::function_ref<Tensors(const variable_list&)> stock) {
  variable_list given{r.tensor(0), r.tensor(1), r.tensor(2), mask};
  if (r.find("dropout_p").toDouble() != 0 || given[0].dim() != 4 || given[1].numel() == 0 || given[2].numel() == 0)
    return declined();
  const bool is_causal = r.find("is_causal").toBool();
  const double scale = r.find("scale").toOptional<double>().value_or(1 / std::sqrt(given[0].size(-1)));
  const auto guarded = [&](const variable_list& x) {
    const Tensors outputs = stock(x);
    guard_node_of(outputs[0]);
    return outputs;
  };
  return with_all_derivatives(
      r, std::move(given), guarded,
      {"GradopsAttentionBackward",
       [=](const variable_list& x) { return Tensors{AttentionFormula(x, is_causal, scale).result()}; },
       [=](const variable_list& x, const variable_list& grads, const BitMask&) {
         return AttentionFormula(x, is_causal, scale).gradients(grads[0]);
       }});
}

std::optional<size_t> place_of_mask(const Request& r) {
  const std::optional<int> place = r.route.aten.schema().argumentIndexWithName("attn_mask");
  return place ? place : r.route.aten.schema().argumentIndexWithName("attn_bias");
}
Tensor attention_mask(const Request& r) {
  return place_of_mask(r) ? r.arguments[*place_of_mask(r)].toOptional<Tensor>().value_or(Tensor()) : Tensor();
}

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
    return call_with(r, {{"query", x[0]}, {"key", x[1]}, {"value", x[2]}, {"attn_mask", x[3]}, {"attn_bias", x[3]}});
  });
}

}  // namespace

void add_attention_routes(Table& table) {
  table.add({"scaled_dot_product_attention"}, {"scaled_dot_product_attention"}, attention, Changes::kGradients);
  table.add_more({"_scaled_dot_product_flash_attention_for_cpu", "_scaled_dot_product_flash_attention",
                  "_scaled_dot_product_efficient_attention", "_scaled_dot_product_cudnn_attention"},
                 attention_within_vmap, Changes::kGradients);
}

}  // namespace gradops::ops::patch
