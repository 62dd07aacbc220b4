// Forward mode. A slope of 0 after an infinite one gives NaN by itself. Before one, as in cbrt(x^3), it looks like a
// mask, so its tangent carries witnesses forwards.
#include "ops/autograd/define.h"
#include "ops/autograd/modes.h"
#include "ops/singular/watch.h"

namespace gradops::ops::singular {
namespace forward {

constexpr int kReach = 4;  // in ops. Until then the witnesses stay in memory
constexpr size_t kMostWitnesses = 4;

struct Witnesses final : c10::BackendMeta {
  c10::intrusive_ptr<BackendMeta> clone(const c10::intrusive_ptr<BackendMeta>&) const override { return {}; }

  Tensors tensors;
  int reach = 0;
  int64_t version = 0;  // of the tangent
};

void add(Witnesses& all, const Tensor& witness, int reach) {
  all.reach = std::max(all.reach, reach);
  if (all.tensors.size() < kMostWitnesses &&
      std::ranges::none_of(all.tensors, [&](auto& x) { return x.is_same(witness); }))
    all.tensors.push_back(witness);
}

Tensors tangents_with_witnesses(const KernelOp& op, const Tensors& tangents, Context& context) {
  const auto* of_rule = as_rule_op(op);
  if (!of_rule || of_rule->is_backward() || of_rule->rule.info.selects)
    return op.derivative.tangents(tangents, context);
  const pointwise::Rule* shortcut = of_rule->shortcut_for(context.arguments);
  const pointwise::Rule& rule = shortcut ? *shortcut : of_rule->rule;

  auto all = c10::make_intrusive<Witnesses>();
  const auto count = std::ranges::count_if(tangents, &Tensor::defined);
  for (const Tensor& tangent : tangents) {
    const c10::BackendMeta* found = tangent.defined() ? tangent.unsafeGetTensorImpl()->get_backend_meta() : nullptr;
    const auto* own = found && is_a<Witnesses>(*found) ? static_cast<const Witnesses*>(found) : nullptr;
    for (size_t k = 0; own && own->version == tangent._version() && k < own->tensors.size(); ++k)
      add(*all, own->tensors[k], own->reach - 1);
  }
  Liveness liveness{};
  if (count == 1 && !all->tensors.empty() && may_be_singular(rule, context.arguments, context.outputs[0])) {
    for (const Tensor& witness : all->tensors) liveness.witnesses.push_back(witness.detach());
    context.liveness = &liveness;
  }
  const Tensors results = op.derivative.tangents(tangents, context);

  // A root of a square is a length. Only a higher power, or a product, can cancel a root to a slope that is not 0.
  const NodeKind kind = kind_of(rule);
  const bool is_product = kind == NodeKind::kProduct;
  if (is_product && count == 1 && of_rule->scalars == pointwise::kTensors)
    return results;  // the constant may be a mask
  static const pointwise::RuleOp& pow = pointwise::rule_op(graph::rule_named("pow"));
  if (is_product ? count == 2 && !tangents[0].is_same(tangents[1])
                 : &of_rule->rule == &pow.rule && kind != NodeKind::kSquare) {
    for (const Tensor& tangent : tangents) {
      if (tangent.defined()) add(*all, tangent, kReach);
    }
  }
  const auto is_result = [&](const Tensor& x) { return x.is_same(results[0]); };
  if (all->reach > 0 && results[0].defined() && !results[0].is_inference() &&
      std::ranges::none_of(tangents, is_result)) {
    all->version = results[0]._version();
    results[0].unsafeGetTensorImpl()->set_backend_meta(std::move(all));
  }
  return results;
}

[[maybe_unused]] const bool is_filtering = (hooks.tangents = tangents_with_witnesses, true);

}  // namespace forward
}  // namespace gradops::ops::singular
