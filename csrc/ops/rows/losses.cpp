// The public losses, with the arguments of torch.nn.functional. Each computes a loss for each sample, and reduces
// those.
#include <ATen/Dispatch.h>
#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/OpMathType.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/where.h>

#include <algorithm>
#include <numeric>

#include "ops/autograd/function.h"
#include "ops/autograd/modes.h"
#include "ops/core/types.h"
#include "ops/pointwise/expression.h"
#include "ops/rows/losses.h"
#include "ops/rows/row_op.h"
#include "ops/rows/total.h"

namespace gradops::ops::rows::losses {

using pointwise::Expression;

// A loss whose arguments have been checked.
struct Loss {
  KernelCall of_samples;
  std::function<Tensor()> factor;   // of each sample's loss, if there is one
  std::function<Tensor()> divisor;  // of the mean, if that is not the count of the samples
  std::function<Tensor()> shares;   // of the samples in the reduced loss, if total_of() can serve
};

// The arguments of a call by their names. Its operands are the input and the target.
struct LossCall : Call {
  LossCall(const Op& op, Arguments arguments) : Call(op, arguments), reduction(option("reduction").toStringRef()) {
    const IValue &averages = option("size_average"), &reduces = option("reduce");
    if (!averages.isNone() || !reduces.isNone())
      reduction = reduces == false ? "none" : averages == false ? "sum" : "mean";
    TORCH_CHECK_VALUE(reduction == "none" || reduction == "mean" || reduction == "sum", op.title,
                      ": reduction must be 'none', 'mean' or 'sum', but is '", reduction, "'");
  }

  // In the type of the call, or undefined.
  Tensor weight(const char* name) const {
    if (option(name).isNone() || !option(name).toTensor().defined()) return {};
    const Tensor& x = option(name).toTensor();
    check_storage(op, name, x);
    TORCH_CHECK(x.device() == device && is_dense(x) && !x.is_complex(), op.title, ": ", name,
                " must be a dense real tensor on ", device);
    return x.to(type);
  }

  std::string reduction;
};

// The factor and the divisor of a cross-entropy in one, from labels that are readable.
Tensor shares_of_labels(const LossCall& call, const Tensor& labels, const Tensor& weight, bool has_factor) {
  const Tensor shares = at::detail::empty_cpu(has_factor ? labels.sizes() : c10::IntArrayRef(), call.type);
  AT_DISPATCH_FLOATING_TYPES(call.type, "shares", [&] {
    const scalar_t* weights = weight.defined() ? weight.const_data_ptr<scalar_t>() : nullptr;
    const int64_t ignored = call.option("ignore_index").toInt(), classes = weights ? weight.numel() : 0;
    const auto weight_of = [&](int64_t label) -> double {  // the kernel reports a label that is out of range
      return label == ignored ? 0 : label >= 0 && label < classes ? weights[label] : 1;
    };
    const c10::ArrayRef all(labels.const_data_ptr<int64_t>(), labels.numel());
    const auto add = [&](long double sum, int64_t label) { return sum + weight_of(label); };
    const long double sum = weights ? std::accumulate(all.begin(), all.end(), 0.0L, add)
                                    : std::ssize(all) - std::ranges::count(all, ignored);
    const double inverse = call.reduction == "mean" ? 1 / static_cast<double>(sum) : 1;
    scalar_t* to = shares.mutable_data_ptr<scalar_t>();
    for (int64_t k = 0, count = shares.numel(); k < count; ++k)
      to[k] = static_cast<scalar_t>(has_factor ? weight_of(all[k]) * inverse : inverse);
  });
  return shares;
}

Loss cross_entropy(const LossCall& call) {
  const std::string& title = call.op.title;
  const Tensor x = call["input"].to(call.type), &target = call["target"];
  Tensor weight = call.weight("weight");
  call.require(x.dim() > 0, 0, "at least a vector of classes");
  const int64_t dim = x.dim() == 1 ? -1 : 1 - x.dim(), ignored = call.option("ignore_index").toInt();
  const c10::SymInt classes = x.sym_size(dim);
  const double smoothing = call.option("label_smoothing").toDouble();
  TORCH_CHECK_VALUE(smoothing >= 0 && smoothing <= 1, title, ": label_smoothing must be from 0 to 1, but is ",
                    smoothing);
  TORCH_CHECK_VALUE(!weight.defined() || (weight.dim() == 1 && weight.sym_size(0) == classes), title,
                    ": weight must have one number for each of ", classes, " classes, but has the shape ",
                    weight.sym_sizes());
  TORCH_CHECK_VALUE(call.type == at::kDouble || !less(1 << 24, classes), title,
                    ": takes over 2^24 classes only in float64");

  const auto mixed = [&](const Tensor& targets, const Tensor& labels, int64_t skipped, double of_target,
                         double of_label) {
    Tensor weights = weight.defined() ? weight : at::scalar_tensor(1, x.options());
    while (weight.defined() && weights.dim() < -dim) weights = weights.unsqueeze(-1);
    const double of_all = smoothing == 0 ? 0 : smoothing / static_cast<double>(classes.guard_int(__FILE__, __LINE__));
    return KernelCall{op_named("mixed_loss"),
                      {x, targets.defined() ? targets : weights, weights, labels, std::vector{dim}, false, skipped,
                       of_target, of_all, of_label}};
  };
  if (target.is_floating_point()) {
    call.require(target.sym_sizes() == x.sym_sizes(), 1, "class indices, or probabilities in the input's shape");
    TORCH_CHECK_VALUE(ignored < 0, title, ": ignore_index needs class indices as the target");
    return {mixed(target.to(call.type), at::scalar_tensor(0, x.options().dtype(at::kLong)), -1, 1 - smoothing, 0)};
  }

  c10::SymDimVector samples(x.sym_sizes());
  samples.erase(samples.end() + dim);
  const bool is_listed = x.dim() == 1 && target.dim() == 1 && equal(target.sym_size(0), 1);  // torch allows this
  TORCH_CHECK_TYPE(target.scalar_type() != at::kBool, title,
                   ": target has the type Bool, which this op does not support");
  TORCH_CHECK_VALUE(is_listed || target.sym_sizes() == c10::SymIntArrayRef(samples), title,
                    ": target must have the shape ", c10::SymIntArrayRef(samples), ", but has the shape ",
                    target.sym_sizes());
  const Tensor labels = on_device((is_listed ? target.squeeze(0) : target).to(at::kLong), call.device);
  const auto of_labels = [=] {
    const Tensor counts = labels.ne(ignored);
    return weight.defined()
               ? at::where(counts, weight.index({labels.clamp(0, classes - 1).unsqueeze(-1)}).squeeze(-1), 0)
               : counts;
  };
  std::function<Tensor()> divisor = [=, type = at::toOpMathType(call.type)] {
    return weight.defined() ? of_labels().sum(type) : of_labels().count_nonzero().to(type);
  };
  if (!weight.defined() && is_readable(labels) && labels.is_contiguous()) {  // three ops fewer
    if (!std::ranges::count(c10::ArrayRef(labels.const_data_ptr<int64_t>(), labels.numel()), ignored))
      divisor = nullptr;
  }
  const bool has_factor = weight.defined() && smoothing == 0;
  const auto is_constant = [](const Tensor& t) {
    return !t.defined() || (is_readable(t) && t.is_contiguous() && is_final_backward({t}));
  };
  std::function<Tensor()> shares;
  if (is_readable(x) && x.element_size() > 2 && is_constant(labels) && is_constant(weight) && labels.numel() > 0 &&
      labels.numel() <= kMostSamples)
    shares = [=, &call] { return shares_of_labels(call, labels, weight, has_factor); };
  if (smoothing > 0) return {mixed({}, labels, ignored, 0, 1 - smoothing), {}, divisor, shares};
  const bool is_long = has_long_rows(x);
  return {{op_named(is_long ? "long_label_loss" : "label_loss"), {x, labels, std::vector{dim}, false, ignored}},
          has_factor ? std::function(of_labels) : nullptr,
          divisor,
          is_long ? nullptr : shares};
}

Loss with_logits(const LossCall& call) {
  const Tensor x = call["input"].to(call.type), weight = call.weight("weight"), of_yes = call.weight("pos_weight");
  call.require(call["target"].sym_sizes() == x.sym_sizes(), 1, "of the input's shape");
  for (const auto& [name, given] : {std::pair{"weight", weight}, {"pos_weight", of_yes}}) {
    TORCH_CHECK(!given.defined() || at::is_expandable_to(given.sym_sizes(), x.sym_sizes()), call.op.title, ": ", name,
                " has the shape ", given.sym_sizes(), ", which does not broadcast to the input's ", x.sym_sizes());
  }
  const KernelOp& op = pointwise::rule_op(pointwise::rule_named("_logit_loss"));
  return {{op, {x, call["target"].to(call.type), of_yes.defined() ? of_yes : at::scalar_tensor(1, x.options())}},
          weight.defined() ? std::function([=] { return weight; }) : nullptr};
}

struct PublicLoss {
  Stack forward(Stack arguments) const {
    const LossCall call(op, arguments);
    Loss loss = prepare(call);
    if (loss.shares && call.reduction != "none") return {total_of(std::move(loss.of_samples), loss.shares())};
    Tensor losses = std::move(loss.of_samples).outputs()[0];
    if (loss.factor) losses = chain(Expression(loss.factor()), Expression(losses)).tensor();
    const at::ScalarType type = gives_opmath ? at::toOpMathType(call.type) : call.type;
    if (call.reduction == "none") return {losses.to(type)};
    // The gradient of a mean is a new tensor, but for a small one that costs less than a second op.
    if (call.reduction == "mean" && !loss.divisor && is_readable(losses) && losses.numel() <= 1 << 16)
      return {losses.mean().to(type)};
    const Tensor sum = losses.sum(at::toOpMathType(call.type));  // a float16 sum would overflow
    return {averaged(call, loss, sum, losses.sym_numel()).to(type)};
  }

  // A gradient for the input, and for a target of floats.
  Stack backward(Stack arguments) const {
    const LossCall call(within_backward, Arguments(arguments).slice(1));
    Tensor grad = arguments[0].toTensor();
    TORCH_CHECK_TYPE(grad.defined() && is_dense(grad), call.op.title, ": grad must be a dense tensor");
    check_storage(call.op, "grad", grad);
    TORCH_CHECK(grad.device() == call.device || grad.dim() == 0, call.op.title, ": input is on the device ",
                call.device, ", but grad is on ", grad.device());
    const FullPrecision guard;
    Loss loss = prepare(call);
    const KernelCall& kernel = loss.of_samples;
    const c10::SymDimVector shape = kernel.op.lay_out(Call(kernel.op, kernel.arguments))[0].sizes;
    if (call.reduction != "none") {
      check_grad(call, grad, {});
      grad = averaged(call, loss, on_device(grad.to(at::toOpMathType(call.type)), call.device),
                      c10::multiply_integers(shape));
      grad = grad.to(call.type).expand_symint(shape);
    }
    check_grad(call, grad, shape);
    grad = grad.to(call.type);
    if (loss.factor) grad = chain(Expression(grad), Expression(loss.factor())).tensor();
    grad = grad.to(kernel.op.outputs[0].type.value_or(call.type));
    const int wanted = call["target"].is_floating_point() ? 0b11 : 0b1;
    const Tensors gradients = std::move(loss.of_samples).gradients(call, {grad}, wanted);
    std::vector<Tensor> results;
    for (size_t k = 0; wanted >> k; ++k) results.push_back(like_operand(gradients[k], call.operand(k)));
    return {results};
  }

  static Tensor averaged(const LossCall& call, const Loss& loss, const Tensor& x, const c10::SymInt& count) {
    return call.reduction == "sum" ? x : loss.divisor ? x / loss.divisor() : x / c10::Scalar(count);
  }

  Loss (*prepare)(const LossCall&);
  Op op, within_backward;
  bool gives_opmath = false;
};

PublicLoss& define_loss(torch::Library& library, const char* name, const char* options,
                        Loss (*prepare)(const LossCall&)) {
  const Op op{.name = name,
              .operands = {{"input"}, {"target"}},
              .outputs = {{"loss"}},
              .options = options,
              .autocast = Autocast::kFloat32,
              .title = c10::str("gradops.", name)};
  PublicLoss& loss = *new PublicLoss{prepare, op};  // it lives as long as the dispatcher
  loss.op.handle = define_composite(library, name + op.signature(), std::bind_front(&PublicLoss::forward, &loss));
  define_composite(library,
                   c10::str(name, "_backward(Tensor grad, Tensor input, Tensor target, ", options, ") -> Tensor[]"),
                   std::bind_front(&PublicLoss::backward, &loss));
  loss.within_backward = loss.op;
  loss.within_backward.title += "_backward";
  implement_autocast(library, loss.op);
  return loss;
}

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  const PublicLoss& plain =
      define_loss(library, "cross_entropy",
                  "Tensor? weight=None, bool? size_average=None, int ignore_index=-100, bool? reduce=None, "
                  "str reduction=\"mean\", float label_smoothing=0.",
                  cross_entropy);
  // For the patch under a GPU's autocast, where torch takes logits in a half type and gives a float.
  const PublicLoss& wide = *new PublicLoss{plain.prepare, plain.op, plain.within_backward, /*gives_opmath=*/true};
  define_composite(library, "_cross_entropy_in_opmath" + wide.op.signature(),
                   std::bind_front(&PublicLoss::forward, &wide));
  define_loss(library, "binary_cross_entropy_with_logits",
              "Tensor? weight=None, bool? size_average=None, bool? reduce=None, str reduction=\"mean\", "
              "Tensor? pos_weight=None",
              with_logits);
}

}  // namespace gradops::ops::rows::losses
