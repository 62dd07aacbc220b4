#include "ops/fuse/translations.h"

#include <map>
#include <set>
#include <sstream>

#include "ops/fuse/pending.h"
#include "ops/patch/routes/route.h"
#include "ops/pointwise/parameters.h"

namespace gradops::ops::fuse {
namespace translating {

using enum Translation::Kind;
using Result = std::optional<Step>;

Step rule(const char* name, std::initializer_list<Step> arguments) { return Step::value(name, arguments); }
Step select(const Step& holds, const Step& a, const Step& b) { return rule("_select", {holds, a, b}); }
Step at_most(const Step& a, const Step& b) { return rule("_less_equal", {a, b}); }
Step scaled(double factor, const Step& x) { return factor == 1 ? x : factor * x; }

// An infinite result is the sign of a number that torch would refuse.
double round_to(at::ScalarType type, double x) {
  return type == at::kHalf       ? double{at::Half(x)}
         : type == at::kBFloat16 ? double{at::BFloat16(x)}
         : type == at::kFloat    ? double{float(x)}
                                 : x;
}
bool overflows(const Site& x, size_t position) {
  return x.arguments[position].isScalar() && std::isfinite(x.number(position)) &&
         std::isinf(round_to(x.type, x.number(position)));
}

// A product is an instruction, and each of these has at most three.
Result power(const Step& x, const Step& y) {
  static const graph::Rule& pow = graph::rule_named("pow");
  if (!y.is_constant() || x.is_constant()) return Step::value(pow, {x, y});
  const double p = y.constant();
  if (const graph::Rule* shortcut = pow.shortcut_for(p); shortcut && p != 3) return Step::value(*shortcut, {x});
  if (p == 3 || p == 5) return x * *power(x, p - 1);
  if (p == 4 || p == 6 || p == 8) return rule("square", {*power(x, p / 2)});
  return p == 0 || p == 1 ? Result() : Step::value(pow, {x, y});
}

Result clip(const Step& x, Result low, Result high) {
  return low && high ? rule("_clip_between", {x, *low, *high})
         : low       ? rule("_clip_min", {x, *low})
         : high      ? rule("_clip_max", {x, *high})
                     : Result();
}

// Unlike a clip, it has the slope 0 at its bounds.
Step hardtanh(const Step& x, const Step& low, const Step& high) {
  return select(at_most(x, low), low, select(at_most(high, x), high, x));
}

// The positions of its bounds, with 0 for one that the op lacks.
Result clamp(const Site& x, int of_low, int of_high) {
  const auto bound = [&](int k) { return k && !x.given[k].isNone() ? x.rounded(k) : Result(); };
  const Result low = bound(of_low), high = bound(of_high);
  if (overflows(x, of_low) || overflows(x, of_high) || (!low && !high)) return {};
  if (!patch::kClampIsFlatAtBounds) return clip(x[0], low, high);
  Step y = x[0];
  for (const Result& each : {low, high}) {
    if (each && each->is_constant() && std::isnan(each->constant())) return {};
  }
  if (low) y = low->is_constant() ? select(at_most(y, *low), *low, y) : rule("_maximum", {y, *low});
  if (high) y = high->is_constant() ? select(at_most(*high, y), *high, y) : rule("_minimum", {y, *high});
  return y;
}

Step hardsigmoid(const Step& x) { return hardtanh(x + 3, 0, 6) / 6; }

Step elu(const Step& x, double alpha, double scale, double input_scale) {
  return select(at_most(x, 0), scaled(alpha * scale, rule("_expm1_from_output", {scaled(input_scale, x)})),
                scaled(scale, x));
}

// A parameter is a constant of the graph. These rules have other forms, in which it may change at no cost.
const std::map<std::string_view, Result (*)(c10::ArrayRef<Step>)> kOtherForms{
    {"add", [](auto x) -> Result { return rule("add", {x[0], scaled(x[2].constant(), x[1]), 1}); }},
    {"sub", [](auto x) -> Result { return rule("sub", {x[0], scaled(x[2].constant(), x[1]), 1}); }},
    {"pow", [](auto x) { return power(x[0], x[1]); }},
    {"leaky_relu", [](auto x) -> Result { return rule("prelu", {x[0], x[1]}); }},
    {"softplus",
     [](auto x) -> Result {
       const Step y = rule("softplus", {scaled(x[1].constant(), x[0]), 1});
       return x[1].constant() == 1 ? y : y / x[1];
     }},
    {"clip", [](auto x) { return clip(x[0], x[1], x[2]); }},
};

// `arguments` are those of the rule's op. Its tensors are among the site's.
Result of_rule(const graph::Rule& own, const Site& site, Arguments arguments) {
  const pointwise::RuleOp& op = pointwise::rule_op(own);
  if (!op.options.empty() && !takes_parameters(op, arguments)) return {};
  c10::SmallVector<Step, 4> steps;
  for (const IValue& x : arguments.slice(0, op.operands.size())) {
    const auto found =
        std::ranges::find_if(site.given, [&](const IValue& y) { return x.isTensor() && x.isSameIdentity(y); });
    if (x.isTensor() && found == site.given.end()) return {};
    steps.push_back(x.isTensor() ? site[found - site.given.begin()] : x.toScalar().toDouble());
  }
  const auto parameters = read_parameters(op, arguments);
  steps.append(parameters.begin(), parameters.begin() + own.info.parameter_count());
  const auto other = kOtherForms.find(own.info.name);
  return other != kOtherForms.end() ? other->second(steps) : Step::value(own, steps);
}

// The ops that the patch does not route, or only for some calls.
std::map<std::string, Translation> make_table() {
  std::map<std::string, Translation> all;
  const auto add = [&](const char* overloads, Translation::Kind kind, Result (*steps)(const Site&)) {
    std::istringstream words(overloads);
    for (std::string word; words >> word;) all.emplace("aten::" + word, Translation{kind, steps});
  };
#define GRADOPS_STEPS(...) []([[maybe_unused]] const Site& x) -> Result { return __VA_ARGS__; }
  add("add.Tensor add.Scalar", kWithMasks, GRADOPS_STEPS(rule("add", {x[0], scaled(x.number(2), x[1]), 1})));
  add("sub.Tensor sub.Scalar", kPromoting, GRADOPS_STEPS(rule("sub", {x[0], scaled(x.number(2), x[1]), 1})));
  add("rsub.Tensor rsub.Scalar", kPromoting, GRADOPS_STEPS(rule("sub", {x[1], scaled(x.number(2), x[0]), 1})));
  add("mul.Tensor mul.Scalar", kWithMasks, GRADOPS_STEPS(rule("mul", {x[0], x[1]})));
  add("div.Tensor div.Scalar", kWithMasks, GRADOPS_STEPS(rule("div", {x[0], x[1]})));
  add("div.Tensor_mode div.Scalar_mode", kWithMasks,
      GRADOPS_STEPS(x.given[2].isNone() ? rule("div", {x[0], x[1]}) : Result()));
  add("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar", kPromoting, GRADOPS_STEPS(power(x[0], x[1])));
  add("exp2", kOneType, GRADOPS_STEPS(rule("ldexp", {1, x[0]})));
  add("clone", kOneType, GRADOPS_STEPS(x.given[1].isNone() ? x[0] : Result()));
  add("addcmul", kOneType, GRADOPS_STEPS(x[0] + scaled(x.number(3), x[1]) * x[2]));
  add("addcdiv", kOneType, GRADOPS_STEPS(x[0] + scaled(x.number(3), x[1]) / x[2]));
  add("lerp.Scalar lerp.Tensor", kOneType, [](const Site& x) -> Result {  // exact at both ends
    const Step gap = x[1] - x[0], is_near = rule("_less", {rule("abs", {x[2]}), 0.5});
    return select(is_near, x[0], x[1]) + select(is_near, x[2], x[2] - 1) * gap;
  });

  add("maximum", kPromoting, GRADOPS_STEPS(rule("_maximum", {x[0], x[1]})));
  add("minimum", kPromoting, GRADOPS_STEPS(rule("_minimum", {x[0], x[1]})));
  add("clamp clamp.Tensor", kOneType, GRADOPS_STEPS(clamp(x, 1, 2)));
  add("clamp_min clamp_min.Tensor", kOneType, GRADOPS_STEPS(clamp(x, 1, 0)));
  add("clamp_max clamp_max.Tensor", kOneType, GRADOPS_STEPS(clamp(x, 0, 1)));
  add("where.self where.ScalarSelf where.ScalarOther where.Scalar", kWithMasks, [](const Site& x) -> Result {
    if (x.given[0].toTensor().scalar_type() != at::kBool || overflows(x, 1) || overflows(x, 2)) return {};
    return select(x[0], x.rounded(1), x.rounded(2));
  });
  add("masked_fill.Scalar", kWithMasks, [](const Site& x) -> Result {
    const Tensor &filled = x.given[0].toTensor(), &mask = x.given[1].toTensor();
    if (filled.scalar_type() != x.type || mask.scalar_type() != at::kBool || mask.device() != filled.device() ||
        overflows(x, 2))
      return {};
    return select(x[1], x.rounded(2), x[0]);
  });
  for (const char* name : {"aten::masked_fill.Scalar", "aten::pow.Scalar"}) all.at(name).is_contiguous = true;

  add("lt.Tensor lt.Scalar", kComparison, GRADOPS_STEPS(rule("_less", {x.stored(0), x.stored(1)})));
  add("gt.Tensor gt.Scalar", kComparison, GRADOPS_STEPS(rule("_less", {x.stored(1), x.stored(0)})));
  add("le.Tensor le.Scalar", kComparison, GRADOPS_STEPS(at_most(x.stored(0), x.stored(1))));
  add("ge.Tensor ge.Scalar", kComparison, GRADOPS_STEPS(at_most(x.stored(1), x.stored(0))));
  add("eq.Tensor eq.Scalar", kComparison, GRADOPS_STEPS(rule("_equal", {x.stored(0), x.stored(1)})));
  add("ne.Tensor ne.Scalar", kComparison, GRADOPS_STEPS(select(rule("_equal", {x.stored(0), x.stored(1)}), 0, 1)));
  add("isnan", kComparison, GRADOPS_STEPS(select(rule("_equal", {x.stored(0), x.stored(0)}), 0, 1)));
  add("isinf", kComparison, GRADOPS_STEPS(rule("_equal", {rule("abs", {x.stored(0)}), math::kInfinity})));
  add("isfinite", kComparison, GRADOPS_STEPS(rule("_less", {rule("abs", {x.stored(0)}), math::kInfinity})));
  add("logical_and bitwise_and.Tensor", kLogic, GRADOPS_STEPS(select(x[0], x[1], 0)));
  add("logical_or bitwise_or.Tensor", kLogic, GRADOPS_STEPS(select(x[0], 1, x[1])));
  add("logical_xor bitwise_xor.Tensor", kLogic, GRADOPS_STEPS(rule("_xor", {x[0], x[1]})));
  add("logical_not bitwise_not", kLogic, GRADOPS_STEPS(select(x[0], 0, 1)));

  add("floor", kOneType, GRADOPS_STEPS(rule("_floor", {x.stored(0)})));
  add("ceil", kOneType, GRADOPS_STEPS(rule("_ceil", {x.stored(0)})));
  add("round", kOneType, GRADOPS_STEPS(rule("_round", {x.stored(0)})));
  add("trunc", kOneType, GRADOPS_STEPS(rule("_trunc", {x.stored(0)})));
  add("frac", kOneType, GRADOPS_STEPS(x.stored(0) - rule("_trunc", {x.stored(0)})));
  add("sign sgn", kOneType, GRADOPS_STEPS(rule("_sign", {x.stored(0)})));
  add("detach", kDetach, GRADOPS_STEPS(Step::of_node(Step::tape->add({Node::kStopGradient, {x[0].node()}}))));
  add("_to_copy", kCast, [](const Site& x) -> Result {
    const Tensor& from = x.given[0].toTensor();
    const bool only_casts = (x.given[2].isNone() || x.given[2].toLayout() == at::kStrided) &&
                            (x.given[3].isNone() || x.given[3].toDevice() == from.device()) && x.given[4] != true &&
                            (x.given[6].isNone() || x.given[6].toMemoryFormat() == at::MemoryFormat::Preserve);
    if (!only_casts || x.given[1].isNone() || !from.is_non_overlapping_and_dense()) return {};
    const at::ScalarType to = x.given[1].toScalarType();
    if (to == at::kBool) return select(x.stored(0), 1, 0);
    if (x.type == at::kBool || (to == at::kFloat && x.type != at::kDouble) || to == at::kDouble) return x[0];
    return rule(to == at::kFloat ? "_to_float32" : to == at::kHalf ? "_to_float16" : "_to_bfloat16", {x[0]});
  });
  add("sum sum.dim_IntList", kSum, GRADOPS_STEPS(x[0]));
  add("mean mean.dim", kMean, GRADOPS_STEPS(x[0]));

  add("log_sigmoid", kOneType, GRADOPS_STEPS(rule("log_sigmoid", {x[0]})));
  add("hardtanh", kOneType,
      GRADOPS_STEPS(x.number(1) <= x.number(2) && !overflows(x, 1) && !overflows(x, 2)
                        ? hardtanh(x[0], x.rounded(1), x.rounded(2))
                        : Result()));
  add("hardsigmoid", kOneType, GRADOPS_STEPS(hardsigmoid(x[0])));
  add("hardswish", kOneType, GRADOPS_STEPS(x[0] * hardsigmoid(x[0])));
  add("elu", kOneType, GRADOPS_STEPS(elu(x[0], x.number(1), x.number(2), x.number(3))));
  add("celu", kOneType, GRADOPS_STEPS(x.number(1) != 0 ? elu(x[0], x.number(1), 1, 1 / x.number(1)) : Result()));
  add("threshold", kOneType,
      GRADOPS_STEPS(overflows(x, 1) || overflows(x, 2) ? Result()
                                                       : select(at_most(x[0], x.rounded(1)), x.rounded(2), x[0])));
  add("hardshrink", kOneType, GRADOPS_STEPS(select(at_most(rule("abs", {x[0]}), x.rounded(1)), 0, x[0])));
  add("softshrink", kOneType, [](const Site& x) -> Result {
    if (!(x.number(1) >= 0) || overflows(x, 1)) return {};
    return select(at_most(rule("abs", {x[0]}), x.rounded(1)), 0, x[0] - rule("_sign", {x[0]}) * x.rounded(1));
  });
  add("prelu", kOneType, [](const Site& x) -> Result {
    const Tensor& weight = x.given[1].toTensor();
    return weight.numel() == 1 && weight.dim() <= std::min<int64_t>(1, x.given[0].toTensor().dim())
               ? rule("prelu", {x[0], x[1]})
               : Result();
  });
#undef GRADOPS_STEPS
  return all;
}

}  // namespace translating

Step Site::operator[](size_t position) const {
  const auto found = std::ranges::find(nodes, int(position), &Value::Operand::position);
  return found != nodes.end() ? Step::of_node(found->value) : number(position);
}

Step Site::rounded(size_t position) const {
  return arguments[position].isScalar() ? translating::round_to(type, number(position)) : (*this)[position];
}

Step Site::stored(size_t position) const {
  const bool is_wide =
      at::isReducedFloatingType(type) && given[position].isTensor() && PendingTensor::of(given[position].toTensor());
  return is_wide ? Step::value(type == at::kHalf ? "_to_float16" : "_to_bfloat16", {(*this)[position]})
                 : rounded(position);
}

std::optional<Translation> translation_of(const c10::OperatorHandle& op) {
  using namespace translating;
  static const auto* table = new std::map(make_table());
  const std::string name = toString(op.operator_name());
  if (const auto found = table->find(name); found != table->end()) return found->second;

  const auto ours = kernel_ops().find(name.starts_with("gradops::") ? name.substr(std::strlen("gradops::")) : "");
  if (ours != kernel_ops().end() && is_a<pointwise::RuleOp>(*ours->second)) {
    const auto& own = static_cast<const pointwise::RuleOp&>(*ours->second);
    if (own.is_backward()) return std::nullopt;
    return Translation{kPromoting, [&own](const Site& x) { return of_rule(own.rule, x, x.given); }};
  }

  const auto route = std::ranges::find(patch::table().routes, op, &patch::Route::aten);
  if (route == patch::table().routes.end() || !route->is_pointwise || route->overwrites ||
      op.schema().returns().size() != 1)
    return std::nullopt;
  return Translation{kOneType, [&route = *route](const Site& x) -> Result {
                       const patch::RuleCall call = patch::rule_call_of(route, x.given, x.is_exact);
                       return call.rule ? of_rule(*call.rule, x, call.arguments) : Result();
                     }};
}

std::optional<Translation> translation_of(const pointwise::GraphOp& op) {
  constexpr size_t kMostNodes = 64;  // planning recurses within a call
  const graph::Graph& graph = op.graph;
  if (graph.outputs.size() != 1 || graph.outputs[0].sum.summed || graph.nodes.size() > kMostNodes ||
      std::ranges::any_of(graph.nodes, [](const Node& x) { return x.grad_mask != rules::kForward; }))
    return std::nullopt;
  return Translation{
      Translation::kWithMasks, [&graph](const Site& x) -> std::optional<Step> {
        if (graph.outputs[0].type.value_or(x.type) != x.type) return {};
        c10::SmallVector<int, 8> copies;
        for (Node node : graph.nodes) {
          for (int& argument : node.arguments) argument = copies[argument];
          copies.push_back(node.kind == Node::kInput ? x[copies.size()].node() : Step::tape->add(std::move(node)));
        }
        return Step::of_node(copies[graph.outputs[0].node]);
      }};
}

bool is_spelling(const c10::OperatorHandle& op) {
  static const auto* names = [] {
    std::istringstream words(
        "__and__ __or__ __xor__ absolute arccos arccosh arcsin arcsinh arctan arctan2 arctanh clamp clip divide "
        "dropout "
        "fix greater greater_equal less less_equal masked_fill maximum minimum multiply negative not_equal relu6 selu "
        "special_erf special_erfc special_erfinv special_exp2 special_expit special_expm1 special_gammaln "
        "special_log1p "
        "special_logit special_xlogy subtract to true_divide type_as where");
    auto* all = new std::set<std::string>(std::istream_iterator<std::string>(words), {});
    for (const graph::Rule& rule : graph::all_rules()) {
      for (const char* alias : rule.info.aliases) all->insert(alias ? alias : "");
    }
    return all;
  }();
  const std::string& name = op.operator_name().name;
  const std::string own = name.substr(name.find("::") + 2);
  const bool is_extremum = (own == "max" || own == "min") && op.operator_name().overload_name == "other";
  return (name.starts_with("aten::") || name.starts_with("gradops::")) && (names->contains(own) || is_extremum) &&
         !op.schema().is_mutable() && op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd);
}

}  // namespace gradops::ops::fuse
