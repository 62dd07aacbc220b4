// Registers every rule's schemas and kernels.
#include "ops/library.h"

#include <torch/library.h>

#include <deque>

#include "ops/composites.h"
#include "ops/inplace.h"
#include "ops/registration.h"
#include "ops/types.h"

namespace gradops::ops {
namespace {

using c10::DispatchKey;
constexpr const char* kFormNames[] = {"", "Scalar_Tensor", "Tensor_Scalar"};

std::deque<Op>& all_ops() {
  static auto* ops = new std::deque<Op>;  // never freed: graphs that outlive the statics still point here
  return *ops;
}

void define_pointwise(torch::Library& library, Op& op) {
  const std::string name = full_name(op.name, op.overload);
  library.def((name + signature(op)).c_str(), {at::Tag::pointwise, at::Tag::pt2_compliant_tag});
  op.handle = find_handle(op.name, op.overload);
  const auto add = [&](DispatchKey key, void (*kernel)(const Op&, c10::DispatchKeySet, Stack&)) {
    implement(library, name, key, [&op, kernel](c10::DispatchKeySet keys, Stack& stack) { kernel(op, keys, stack); });
  };
  implement_on_devices(library, name, [&op](c10::DispatchKeySet, Stack& stack) { compute(op, stack); });
  add(DispatchKey::Autograd, differentiate);
  implement(library, name, DispatchKey::Batched, [&op](c10::DispatchKeySet, Stack& stack) {
    batch(*op.handle, output_type(op, op.arguments_on(stack)), stack);
  });
  const rules::Autocast policy = op.pass == rules::kForward ? op.rule.info.autocast : rules::Autocast::kNone;
  if (policy != rules::Autocast::kNone) add(DispatchKey::AutocastCUDA, autocast);
  if (policy == rules::Autocast::kFloat32 || policy == rules::Autocast::kLowerPrecision)
    add(DispatchKey::AutocastCPU, autocast);
}

// A binary op's public backward sums over broadcast dimensions, so its pointwise passes are private ops. They cannot
// be overloads of one name: torch's JIT tells overloads apart by their arguments alone.
Op& add_op(Rule& rule, Pass pass, Form form) {
  constexpr const char* kSuffixes[] = {"", "_backward_x", "_backward_y", "_backward_xy"};
  std::string name = rule.info.name;
  if (pass != rules::kForward) {
    name = rule.info.operand_count() == 1 ? name + "_backward" : (name[0] == '_' ? "" : "_") + name + kSuffixes[pass];
  }
  all_ops().push_back({rule, pass, form, name, kFormNames[form]});
  rule.ops[pass][form] = &all_ops().back();
  return all_ops().back();
}

// The backward pass with a gradient for each operand that is a tensor.
Pass full_backward(const Rule& rule, Form form) {
  if (rule.info.operand_count() == 1 || form == kNumberY) return rules::kBackwardX;
  return form == kNumberX ? rules::kBackwardY : rules::kBackwardXY;
}

void define_form(torch::Library& library, Rule& rule, Form form) {
  const Pass full = full_backward(rule, form);
  for (int pass = rule.has_forward || rule.info.output_of ? rules::kForward : rules::kBackwardX; pass < rules::kPasses;
       ++pass) {
    if ((pass & ~full) == 0) define_pointwise(library, add_op(rule, static_cast<Pass>(pass), form));
  }
  if (rule.info.name[0] == '_') return;
  const Op *forward = rule.ops[rules::kForward][form], *backward = rule.ops[full][form];
  const bool binary = rule.info.operand_count() == 2;
  const auto define_backward = [&](const std::string& name) {
    define_composite(library, full_name(name + "_backward", kFormNames[form]), signature(*backward), [=](Stack stack) {
      return binary ? operand_gradients(*backward, std::move(stack)) : backward->call(std::move(stack));
    });
  };
  if (binary) define_backward(rule.info.name);
  for (const char* alias : rule.info.aliases) {
    if (!alias) continue;
    define_composite(library, full_name(alias, kFormNames[form]), signature(*forward),
                     [=](Stack stack) { return forward->call(std::move(stack)); });
    define_backward(alias);
  }
}

}  // namespace

std::vector<std::pair<std::string, std::string>> pointwise_op_names() {
  std::vector<std::pair<std::string, std::string>> names;
  for (const Op& op : all_ops()) names.emplace_back(op.name, op.overload);
  return names;
}

TORCH_LIBRARY(gradops, library) {
  for (Rule& rule : all_rules()) {
    define_form(library, rule, kTensors);
    if (rule.info.operand_count() == 1) continue;
    define_form(library, rule, kNumberY);
    define_form(library, rule, kNumberX);
  }
  define_in_place_ops(library);
  for (const Composite& composite : special_composites()) {
    define_composite(library, composite.name, composite.signature, composite.function);
  }
}

}  // namespace gradops::ops
