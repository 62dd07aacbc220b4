// The cross-entropy of each row. losses.cpp adds torch's options. docs/ops.md has the formulas.
#include <ATen/ops/_assert_async.h>
#include <ATen/ops/arange.h>

#include "ops/rows/softmax.h"
#include "ops/rows/total.h"

namespace gradops::ops::rows::cross_entropy {

using namespace kernels::rows;
using E = Expression;

bool is_mixed(const Context& c) { return c.op.operands.size() > 2; }
bool is_long(const Context& c) { return c.op.outputs.size() > 1; }

// The target distribution that the kernels derive from their operands and options, rebuilt with tensor ops.
class Targets {
 public:
  explicit Targets(const Context& c) : c_(c), along_(c) {
    const Tensor& x = c["x"];
    const int64_t dim = c.option("dims").toIntList().get(0);
    const Tensor label = c["label"].dim() < -dim - 1 ? c["label"] : c["label"].unsqueeze(dim);
    Tensor classes = at::arange(x.sym_size(dim), label.options());
    while (classes.dim() < -dim) classes = classes.unsqueeze(-1);
    counts_ = E(label.ne(c.option("ignored").toInt()));
    is_label_ = E(classes.eq(label).to(at::toOpMathType(x.scalar_type())));
  }

  E counted(const E& x) const { return select(counts_, x, 0); }
  E unweighted() const {
    return chain(option("of_target"), to_opmath(c_["target"])) + option("of_all") + option("of_label") * is_label_;
  }
  E shares() const { return is_mixed(c_) ? to_opmath(c_["weight"]) * unweighted() : is_label_; }
  E by_target() const { return option("of_target") * to_opmath(c_["weight"]); }
  E softmax() const { return along_("softmax", {to_opmath(c_["x"])}); }
  E surprise() const { return -along_("log_softmax", {to_opmath(c_["x"])}); }

 private:
  double option(const char* name) const { return c_.option(name).toDouble(); }

  const Context& c_;
  const Along along_;
  E counts_ = 0, is_label_ = 0;
};

Tensors backward(const Tensors& grads, const Context& c) {
  const Along along(c);
  const size_t count = c.op.operands.size();
  const bool fuses = c.wants(0) && is_final_backward({grads[0], c["x"]}) &&
                     (!is_mixed(c) || is_final_backward({c["target"], c["weight"]}));
  Tensors results(count - 1);
  if (fuses) {
    Stack operands(c.arguments.begin(), c.arguments.begin() + count);
    operands.emplace_back(grads[0]);
    const Stack options(c.arguments.begin() + count + 2, c.arguments.end());
    if (is_long(c)) operands.emplace_back(c["odds"]);
    const char* name = is_mixed(c)  ? "mixed_loss_backward"
                       : is_long(c) ? "long_label_loss_backward"
                                    : "label_loss_backward";
    results[0] = along.kernel(name, operands, options)[0];
    if (c.wanted.low() == 1) return results;
  }
  const Targets targets(c);
  const Tensor given = grads[0].to(at::toOpMathType(c["x"].scalar_type()));
  const E grad = targets.counted(given.dim() == 0 ? E(given) : along.from_numbers(given));
  if (c.wants(0) && !fuses)
    results[0] = softmax::gradient_of_log(along, chain(-grad, targets.shares()), targets.softmax()).tensor();
  if (c.wants(1)) results[1] = chain(chain(grad, targets.by_target()), targets.surprise()).tensor();
  if (c.wants(2)) results[2] = chain(chain(grad, targets.unweighted()), targets.surprise()).tensor();
  return results;
}

Tensors tangent(const Tensors& tangents, const Context& c) {
  const Along along(c);
  const Targets targets(c);
  E terms = 0, of_shares = 0;
  if (c.wants(0))
    terms = -chain(targets.shares(), softmax::tangent_of_log(along, to_opmath(tangents[0]), targets.softmax()));
  if (c.wants(1)) of_shares = chain(to_opmath(tangents[1]), targets.by_target());
  if (c.wants(2)) of_shares = of_shares + chain(to_opmath(tangents[2]), targets.unweighted());
  if (!of_shares.is_zero()) terms = terms + chain(of_shares, targets.surprise());
  return {along.to_numbers(targets.counted(along.sum(terms)))};
}

// On a GPU a bad label stops the device, as in torch, so that the host need not wait for the answer.
Tensors check_labels(const Call& call) {
  const c10::DimVector dims = call.option("dims").toDimVector();
  TORCH_CHECK_VALUE(dims.size() == 1, call.op.title, ": takes one dimension of classes");
  const int64_t classes = call["x"].size(dims[0]), ignored = call.option("ignored").toInt();
  const Tensor labels = call["label"].contiguous();
  if (!call.device.is_cpu()) {
    at::_assert_async(labels.clamp(0, classes - 1).eq(labels).logical_or_(labels.eq(ignored)).all(),
                      "gradops.cross_entropy: a target is out of bounds");
    return {};
  }
  for (const int64_t label : c10::ArrayRef(labels.const_data_ptr<int64_t>(), labels.numel())) {
    TORCH_CHECK_INDEX(label == ignored || (label >= 0 && label < classes), call.op.title, ": target ", label,
                      " is out of bounds for ", classes, " classes");
  }
  return {};
}

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  const Slot x = row("x"), target = row("target"), weight = row("weight"), by_x = row("by_x");
  const Slot label = number("label", at::kLong), grad = number("grad"), loss = number("loss");
  const char *title = "gradops.cross_entropy", *plain = "int ignored",
             *mixed = "int ignored, float of_target, float of_all, float of_label";
  define(library, {.name = "label_loss", .operands = {x, label}, .outputs = {loss}, .options = plain, .title = title},
         {.algorithm = kAlgorithm<LabelLoss>.algorithm, .first = check_labels}, {{{"x", "label"}}, backward, tangent});
  define(library, {.name = "label_loss_backward", .operands = {x, label, grad}, .outputs = {by_x}, .options = plain},
         kAlgorithm<LabelLossBackward>);
  // Its numbers are doubles, so that the loss of halves may be a float.
  const Slot odds = number("odds", at::kDouble);
  define(library,
         {.name = "long_label_loss",
          .operands = {x, label},
          .outputs = {number("loss", at::kDouble), odds},
          .options = plain,
          .title = title},
         {.algorithm = kAlgorithm<LongLabelLoss>.algorithm, .first = check_labels},
         {{{"x", "label", "odds"}}, backward, tangent});
  define(library,
         {.name = "long_label_loss_backward",
          .operands = {x, label, number("grad", at::kDouble), odds},
          .outputs = {by_x},
          .options = plain},
         kAlgorithm<LongLabelLossBackward>);
  const std::vector all{"x", "target", "weight", "label"};
  define(library,
         {.name = "mixed_loss",
          .operands = {x, target, weight, label},
          .outputs = {loss},
          .options = mixed,
          .title = title},
         {.algorithm = kAlgorithm<MixedLoss>.algorithm, .first = check_labels},
         {{all, {"x", "weight", "label"}, {"x", "target", "label"}}, backward, tangent});
  define(library,
         {.name = "mixed_loss_backward",
          .operands = {x, target, weight, label, grad},
          .outputs = {by_x},
          .options = mixed},
         kAlgorithm<MixedLossBackward>);
  for (const char* name : {"label_loss", "mixed_loss"}) define_total(library, op_named(name));
}

}  // namespace gradops::ops::rows::cross_entropy
