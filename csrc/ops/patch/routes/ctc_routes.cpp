// The route of ctc_loss, which in torch has no second derivative, no forward mode and no batching rule.
#include <ATen/EmptyTensor.h>
#include <ATen/TensorOperators.h>
#include <ATen/core/Reduction.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/where.h>

#include "ops/patch/routes/fused.h"

namespace gradops::ops::patch {
namespace ctc {

// In place of the logarithm of 0, whose derivatives would be NaN. A sum of millions of them stays finite in float32.
constexpr double kNever = -1e30;

// The forward recursion of Graves et al. 2006, "Connectionist temporal classification". Its inputs are the
// log-probabilities, the targets, and the lengths of both.
struct Loss {
  Tensors operator()(const variable_list& x) const {
    const Tensor log_probs = x[0].dim() == 2 ? x[0].unsqueeze(1) : x[0];
    const Tensor frames = x[2].to(x[0].device(), at::kLong).reshape({-1, 1}),
                 lengths = x[3].to(x[0].device(), at::kLong).reshape({-1, 1});
    const Tensor states = states_of(x[1].to(x[0].device(), at::kLong), lengths, x[0].dim() == 2);
    const int64_t count = states.size(1);
    const auto earlier = [=](const Tensor& y, int64_t by, double filler) {
      return at::constant_pad_nd(y, {by, 0}, filler).slice(1, 0, count);
    };
    const Tensor cannot_skip = states.eq(earlier(states, 2, blank)).logical_or(states.eq(blank));
    const variable_list emitted =
        log_probs.gather(2, states.expand({log_probs.size(0), -1, -1})).clamp_min(kNever).unbind();

    // Before the first frame, all the weight is on the leading blank.
    Tensor paths = at::constant_pad_nd(log_probs.new_zeros({states.size(0), 1}), {0, count - 1}, kNever);
    for (size_t t = 0; t < emitted.size(); ++t) {
      Tensor skipping = earlier(paths, 2, kNever).masked_fill(cannot_skip, kNever);
      paths = at::where(frames.gt(int64_t(t)),
                        at::stack({paths, earlier(paths, 1, kNever), skipping}).logsumexp(0) + emitted[t], paths);
    }
    Tensor losses =
        -at::stack({paths.gather(1, 2 * lengths), earlier(paths, 1, kNever).gather(1, 2 * lengths)}).logsumexp(0);

    // torch's gradient has the term exp(log_probs), which the derivative of a log_softmax then removes.
    const Tensor is_padding = at::arange(log_probs.size(0), frames.options()).unsqueeze(1).ge(frames.t()).unsqueeze(2);
    const Tensor total = log_probs.masked_fill(is_padding, kNever).exp().sum(c10::IntArrayRef{0, 2}).unsqueeze(1);
    // A target that no path spells has an infinite loss, and no finite gradient.
    losses = (losses + (total - total.detach())) *
             at::ones_like(losses).masked_fill(losses.gt(-kNever / 2), zeroes_infinity ? 0 : math::kInfinity);
    if (reduction == at::Reduction::None) return {x[0].dim() == 2 ? losses.reshape({}) : losses.squeeze(1)};
    return {reduction == at::Reduction::Sum ? losses.sum() : (losses / lengths.clamp_min(1)).mean()};
  }

  // The labels of each target, with blanks around and between them.
  Tensor states_of(Tensor targets, const Tensor& lengths, bool is_single) const {
    const bool are_joined = targets.dim() == 1 && !is_single;
    const int64_t longest = are_joined ? lengths.max().item<int64_t>() : targets.size(-1);
    const Tensor places = at::arange(longest + 1, lengths.options());
    targets = at::constant_pad_nd(targets, {0, 1}, blank);
    if (are_joined) targets = targets.index({(lengths.cumsum(0) - lengths + places).clamp_max(targets.size(0) - 1)});
    const Tensor labels = at::where(places.lt(lengths), targets, blank);
    return at::constant_pad_nd(labels.unsqueeze(2), {1, 0}, blank).flatten(1);
  }

  int64_t blank, reduction;
  bool zeroes_infinity;
};

// Within torch.func, a factory would give a wrapper, which has no memory to fill.
Tensor tensor_of(c10::IntArrayRef numbers) {
  Tensor x = at::detail::empty_cpu({std::ssize(numbers)}, at::kLong);
  std::ranges::copy(numbers, x.mutable_data_ptr<int64_t>());
  return x;
}

Tensors route(const Request& r) {
  if (is_compiled(r) || r.tensor(0).numel() == 0 || !is_full_precision(r.tensor(0))) return declined();
  const Loss loss{r.find("blank").toInt(), r.find("reduction").toInt(), r.find("zero_infinity").toBool()};
  variable_list inputs{r.tensor(0), r.tensor(1)};
  for (const IValue& lengths : r.arguments.slice(2, 2))
    inputs.push_back(lengths.isTensor() ? lengths.toTensor() : tensor_of(lengths.toIntVector()));
  if (is_any_batched(inputs)) return loss(inputs);
  return with_all_derivatives(r, std::move(inputs),
                              [&](const variable_list& x) { return call_with(r, {{"log_probs", x[0]}}); },
                              {"GradopsCtcLossBackward", loss});
}

}  // namespace ctc

void add_ctc_routes(Table& table) {
  table.add({"ctc_loss"}, {"ctc_loss.IntList", "ctc_loss.Tensor"}, ctc::route, Changes::kGradients);
  table.mark(&Route::is_layer), table.mark(&Route::lacks_batching_rule);
}

}  // namespace gradops::ops::patch
