#include "ops/singular/node_kinds.h"

#include <torch/csrc/autograd/functions/tensor.h>
#include <torch/csrc/autograd/generated/Functions.h>

#include <sstream>
#include <typeindex>

#include "ops/autograd/relay.h"
#include "ops/graph/differentiate.h"
#include "ops/pointwise/graph_op.h"

namespace gradops::ops::singular {
namespace {

using enum NodeKind;
using enum Singularity::Sign;

// torch's nodes, without the ending "Backward0". Any other that torch generates is kOther.
const std::pair<NodeKind, const char*> kNodesOfTorch[] = {
    {kCopy, "Alias Clone ToCopy"},
    {kAdd, "Add"},
    {kSubtract, "Neg Rsub Sub"},
    {kMove,
     "AsStrided Cat ConstantPadNd Cumsum DiagEmbed Diagonal Expand Flip Mean Permute Repeat ReshapeAlias Roll Select "
     "Slice Split SplitWithSizes Squeeze Stack Sum T Trace Transpose Tril Triu Unbind Unfold UnsafeView Unsqueeze "
     "View"},
    {kMask, "Clamp ClampMax ClampMin Hardtanh MaskedFill Maximum Minimum NanToNum NativeDropout Relu Threshold Where"},
    {kPick,
     "AdaptiveAvgPool2D Amax Amin AvgPool2D Embedding Gather Index IndexAdd IndexPut IndexSelect MaskedSelect Max "
     "MaxPool2DWithIndices Min Nansum NllLoss NllLoss2D Put Scatter ScatterAdd Sort Take Topk"},
    {kProduct, "Mul"},
    {kQuotient, "Div"},
    {kMatrixProduct, "Addmm Addmv Baddbmm Bmm Convolution Dot Mm Mv"},
    {kSquares, "MseLoss Var"},
    {kElementwise,
     "Abs Addcmul Asinh Atan Cos Cosh Elu Erf Erfc Exp Exp2 Expm1 Gelu Hardsigmoid Hardswish LeakyRelu Lerp LogSigmoid "
     "Logaddexp Mish Sigmoid Silu Sin Sinc Sinh Softplus Tanh"},
    {kWithPole,
     "Acos Acosh Addcdiv Asin Atanh Digamma Erfinv Lgamma Log Log10 Log1P Log2 Logit Pow Reciprocal Rsqrt Sqrt Tan"},
    {kLoss, "BinaryCrossEntropy"},
    {kNormalising,
     "BinaryCrossEntropyWithLogits HuberLoss LogSoftmax Logsumexp NativeBatchNorm NativeGroupNorm NativeLayerNorm "
     "SmoothL1Loss Softmax"},
};

// Our ops that are not elementwise, by the start of their names.
const std::pair<NodeKind, const char*> kOwnOps[] = {
    {kMatrixProduct, "_matrices_matmul"},
    {kNormalising,
     "_rows_label_loss _rows_log_softmax _rows_logsumexp _rows_long_label_loss _rows_mixed_loss _rows_softmax"},
    {kMove, "_total"},
};

const std::pair<Singularity, const char*> kSingularRules[] = {
    {{kInfiniteValue},
     "_inverse_square _polygamma atanh digamma erfinv gamma lbeta lgamma log log10 log1mexp log1p log2 logit ndtri "
     "rcbrt reciprocal rsqrt trigamma"},
    {{kInfiniteValue, 1}, "xlogy"},
    {{kOverflow}, "cosh exp expm1 i0 i1 sinh"},
    {{kValueOfZero}, "acosh cbrt sqrt"},
    {{kZeroOrInfinite}, "pow"},
    {{kOperandOfOne}, "acos asin"},
    {{kNotFiniteValue, 1}, "div"},
    {{kOrigin, 1}, "atan2"},
};

template <class Value, size_t kRows>
const Value* find_word(const std::pair<Value, const char*> (&table)[kRows], const auto& matches) {
  for (const auto& [value, text] : table) {
    std::istringstream words(text);
    for (std::string word; words >> word;) {
      if (matches(word)) return &value;
    }
  }
  return nullptr;
}

NodeKind kind_in_torch(const std::string& name) {
  const size_t end = name.find("Backward");
  if (end == name.npos || end + std::strlen("Backward0") != name.size() || !std::isdigit(name.back())) return kOpaque;
  const NodeKind* kind = find_word(kNodesOfTorch, [&](const std::string& word) { return word == name.substr(0, end); });
  return kind ? *kind : kOther;
}

NodeKind kind_of_ours(const OpNode& node) {
  const KernelOp& op = node.op();
  if (const auto* of_rule = dynamic_cast<const pointwise::RuleOp*>(&op)) {
    const pointwise::Rule* shortcut = of_rule->shortcut_for(node.constants());
    return kind_of(shortcut ? *shortcut : of_rule->rule);
  }
  if (is_a<pointwise::GraphOp>(op)) return traits_of(node) & kHasPole ? kWithPole : kElementwise;
  if (!op.weak_from_this().expired()) return kOther;  // a loop, whose address may be used again
  thread_local std::unordered_map<const KernelOp*, NodeKind> known;
  const auto [found, is_new] = known.try_emplace(&op, kOther);
  if (const NodeKind* kind =
          is_new ? find_word(kOwnOps, [&](auto& word) { return op.name.starts_with(word); }) : nullptr)
    found->second = *kind;
  return found->second;
}

// Two calls of x[0] give two nodes.
bool have_one_value(const Edge& a, const Edge& b) {
  return a == b || (a.is_valid() && b.is_valid() && typeid(*a.function) == typeid(*b.function) &&
                    kind_of(*a.function) == kMove && a.function->next_edges() == b.function->next_edges());
}

// What the terms of a sum are, as bits.
enum Terms { kHasSquare = 1, kHasProduct = 2, kHasDifference = 4, kHasOther = 8 };

int terms_of(const Edge& edge, int& budget) {
  if (!edge.is_valid()) return 0;  // a constant
  if (--budget < 0) return kHasOther;
  const Node& node = *edge.function;
  const NodeKind kind = kind_of(node);
  const auto valid = std::ranges::count_if(node.next_edges(), &Edge::is_valid);
  if (is_square(node) || kind == kSquares) return kHasSquare;
  if (kind == kMatrixProduct || (kind == kProduct && valid == 2)) {
    const bool adds = node.num_outputs() > 2;  // as addmm does
    return (adds ? terms_of(node.next_edge(0), budget) : 0) | kHasProduct;
  }
  if (kind == kOpaque || kind > kQuotient || (kind == kQuotient && valid == 2)) return kHasOther;
  int terms = kind == kSubtract ? kHasDifference : 0;
  for (const Edge& next : node.next_edges()) terms |= terms_of(next, budget);
  return terms;
}

}  // namespace

NodeKind kind_of(const pointwise::Rule& rule) {
  static const auto* named = new std::unordered_map<const pointwise::Rule*, NodeKind>{
      {&graph::rule_named("add"), kAdd},      {&graph::rule_named("sub"), kSubtract},
      {&graph::rule_named("neg"), kSubtract}, {&graph::rule_named("mul"), kProduct},
      {&graph::rule_named("div"), kQuotient}, {&graph::rule_named("square"), kSquare},
      {&graph::rule_named("tan"), kWithPole}};
  if (const auto found = named->find(&rule); found != named->end()) return found->second;
  const Singularity* singularity = singularity_of(rule);
  return rule.info.selects ? kMask : singularity && singularity->sign != kOverflow ? kWithPole : kElementwise;
}

bool takes_length(const KernelOp& op) { return op.name == "_rows_norm" || op.name == "_matrices_cdist"; }

bool is_square(const Node& node) {
  const NodeKind kind = kind_of(node);
  return kind == kSquare || (kind == kProduct && node.num_outputs() > 1 && node.next_edge(0).is_valid() &&
                             have_one_value(node.next_edge(0), node.next_edge(1)));
}

bool weighs_entries(const Node& node) {
  const NodeKind kind = kind_of(node);
  const std::string name = kind == kNormalising || kind == kOther ? node.name() : "";
  const auto has = [&](const char* word) { return name.find(word) != name.npos; };
  return (has("Softmax") && !has("LogSoftmax")) || has("Attention");
}

bool multiplies_matrices(const Node& node) {
  return kind_of(node) == kMatrixProduct && node.name().ends_with("mBackward0");
}

int traits_of(const Node& node) { return as_ours(node) ? traits_of(as_ours(node)->op()) : 0; }

int traits_of(const KernelOp& any) {
  if (!is_a<pointwise::GraphOp>(any)) return 0;
  const auto& op = static_cast<const pointwise::GraphOp&>(any);
  if (const int known = op.traits.load(std::memory_order_relaxed); known >= 0) return known;
  int traits = op.outputs.size() > 1 || op.graph.outputs[0].sum.summed ? kMovesGradients : 0;
  const std::vector<bool> is_needed = graph::nodes_of_derivatives(op.graph);
  for (size_t n = 0; n < is_needed.size(); ++n) {
    if (!is_needed[n]) continue;
    const graph::Node& x = op.graph.nodes[n];
    const NodeKind kind = x.rule ? kind_of(*x.rule) : kCopy;
    traits |= (kind == kWithPole || kind == kQuotient ? kHasPole : 0) |
              (x.rule && singularity_of(*x.rule) ? kHasSource : 0) | (kind == kMask ? kMovesGradients : 0);
  }
  return op.traits = traits;
}

NodeKind kind_of(const Node& node) {
  if (const OpNode* ours = as_ours(node)) return kind_of_ours(*ours);
  thread_local std::unordered_map<std::type_index, NodeKind> known;
  const auto [found, is_new] = known.try_emplace(typeid(node), kOpaque);
  if (is_new && typeid(node) == typeid(torch::autograd::CopyBackwards)) found->second = kMove;
  if (is_new && is_a<Relay>(node)) found->second = kCopy;
  if (is_new && std::strstr(typeid(node).name(), "generated")) found->second = kind_in_torch(node.name());
  using Power = torch::autograd::generated::PowBackward0;
  const bool is_square =
      found->second == kWithPole && typeid(node) == typeid(Power) && static_cast<const Power&>(node).exponent.equal(2);
  return is_square ? kSquare : found->second;
}

const Singularity* singularity_of(const pointwise::Rule& rule) {
  static const auto* of_rule = [] {
    auto* all = new std::vector<const Singularity*>;
    for (const pointwise::Rule& each : graph::all_rules()) {
      const char* name = each.output_of ? each.output_of->info.name : each.info.name;
      all->push_back(find_word(kSingularRules, [=](const std::string& word) { return word == name; }));
    }
    return all;
  }();
  return (*of_rule)[rule.number];
}

bool is_squared_length(const Edge& edge) {
  int budget = 32;  // nodes. The longest spelling of a distance has about 20
  const int terms = terms_of(edge, budget);
  return terms == kHasSquare || (!(terms & kHasOther) && terms & kHasProduct && terms != kHasProduct);
}

}  // namespace gradops::ops::singular
