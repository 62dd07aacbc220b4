// Registers every rule's ops.
#include "ops/autograd/define.h"
#include "ops/autograd/function.h"
#include "ops/pointwise/graph_op.h"
#include "ops/pointwise/in_place.h"
#include "ops/pointwise/spellings.h"

namespace gradops::ops::pointwise {
namespace {

void define_overload(torch::Library& library, const Rule& rule, ScalarOverload scalars) {
  int every_gradient = 0;
  for (int k = 0; k < rule.info.operand_count(); ++k) every_gradient |= is_number(scalars, k) ? 0 : mask_of(k);
  for (int grad_mask = 0; grad_mask < rules::kGradMasks; ++grad_mask) {
    if (grad_mask & ~every_gradient || !rule.computes(grad_mask)) continue;
    auto* op = new RuleOp(rule, GradMask{grad_mask}, scalars);
    define_kernels(library, *op, {at::Tag::pointwise});
    rule_ops[rule.number][grad_mask][scalars] = op;
  }
  if (rule.info.name[0] == '_') return;

  const RuleOp *forward = &rule_op(rule, rules::kForward, scalars), *backward = &rule_op(rule, every_gradient, scalars);
  const auto define_as = [&](const std::string& name, const RuleOp* op) {
    define_composite(library, Op{name, op->overload}.full_name() + op->signature(), [op](Stack arguments) {
      const Tensors results =
          op->is_backward() && op->operands.size() > 2 ? operand_gradients(*op, arguments) : op->call(arguments);
      return Stack(results.begin(), results.end());
    });
  };
  if (rule.info.operand_count() > 1) define_as(c10::str(rule.info.name, "_backward"), backward);
  for (const char* alias : rule.info.aliases) {
    if (!alias) continue;
    define_as(alias, forward);
    define_as(c10::str(alias, "_backward"), backward);
  }
  if (rule.info.in_place) define_in_place(library, *forward);
}

}  // namespace

TORCH_LIBRARY(gradops, library) {
  for (const Rule& rule : graph::all_rules()) {
    if (rule.is_only_in_graphs) continue;
    define_overload(library, rule, kTensors);
    if (rule.info.operand_count() != 2) continue;
    define_overload(library, rule, kScalarY);
    define_overload(library, rule, kScalarX);
  }
  define_spellings(library);
  define_complex(library);
  define_graph_op(library);
}

}  // namespace gradops::ops::pointwise
