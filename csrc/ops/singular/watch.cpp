// The forward pass: finds the sources, and gives a Watch to the nodes that follow them.
#include "ops/singular/watch.h"

#include <ATen/SavedTensorHooks.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <span>

#include "ops/autograd/define.h"
#include "ops/autograd/levels.h"
#include "ops/autograd/modes.h"
#include "ops/core/types.h"
#include "ops/pointwise/graph_op.h"
#include "ops/singular/dropped.h"
#include "ops/singular/lengths.h"
#include "ops/singular/passes.h"
#include "ops/singular/peek.h"
#include "ops/singular/poles.h"

namespace gradops::ops::singular {
namespace {

using enum NodeKind;
using enum Singularity::Sign;

// A source that is known to be singular is rare, and may look far. Where its numbers cannot be seen, every call pays.
// Then only roots and logarithms, which meet an exact 0 in ordinary use, look past an op that is not elementwise.
constexpr int kReachIfKnown = 40, kReachOfRoot = 12, kReachOfOthers = 6;
constexpr int kCostOfMove = 2, kCostOfRows = 7, kCostOfLinearMap = 13;
// Nodes of ops that gradops does not see, in a row.
constexpr int kMostUnseen = 3;

// The nodes that a backward pass makes already have the zero rule's result built in.
thread_local uint64_t first_forward_node = 0;

class Hook final : public OwnHook {
 public:
  explicit Hook(std::shared_ptr<Watch> watch) : watch(std::move(watch)) {}
  variable_list operator()(const variable_list& outputs, const variable_list& inputs) override {
    variable_list results = outputs;
    watch->after(inputs, results);
    return results;
  }

  const std::shared_ptr<Watch> watch;
};

GRADOPS_RARE Watch& add_watch(Node& node) {
  ++live_watches;
  const std::shared_ptr<Watch> watch(new Watch(node), [](Watch* done) {
    --live_watches, watches_for_passes -= done->is_lasting + done->is_dropped;
    delete done;
  });
  if (OpNode* ours = as_ours(node)) {
    ours->filter = watch;
  } else {
    node.add_post_hook(std::make_unique<Hook>(watch));
  }
  watch->producers.resize(node.num_outputs());
  return *watch;
}

void make_lasting(Watch& watch) { watches_for_passes += !std::exchange(watch.is_lasting, true), listen_to_passes(); }
void make_dropped(Watch& watch) { watches_for_passes += !std::exchange(watch.is_dropped, true), listen_to_passes(); }

// A checkpoint runs forward code within a custom Function's backward pass, or while it unpacks a saved tensor.
GRADOPS_RARE bool is_in_derivative() {
  if (torch::autograd::get_current_graph_task_id() < 0) return false;
  const auto running = torch::autograd::get_current_node();
  if (!running || kind_of(*running) == kOpaque) return false;
  first_forward_node = at::sequence_number::peek();
  return true;
}

// Goes on behind each watch for which `visit` is true. A chain may be too long for recursion.
void walk_back(Watch& first, bool (*visit)(Watch&)) {
  for (c10::SmallVector<Watch*, 8> open{&first}; !open.empty();) {
    if (Watch* watch = open.pop_back_val(); watch && visit(*watch))
      open.append(watch->producers.begin(), watch->producers.end());
  }
}

// At the origin r cos(angle) has a slope, though neither factor has one. It is then NaN, as in torch.
void restore_lengths(Watch& watch) {
  walk_back(watch, [](Watch& x) {
    if (x.follows_length) x.is_flat_at_zero = false;
    return std::exchange(x.follows_length, false);
  });
}

void note_vanishing(const Watch& follower) {
  for (Watch* producer : follower.producers) {
    if (producer) walk_back(*producer, [](Watch& x) { return !std::exchange(x.precedes_vanishing, true); });
  }
}

bool is_number(const IValue& x) {
  return x.isScalar() || (x.isTensor() && x.toTensor().unsafeGetTensorImpl()->is_wrapped_number());
}

bool scales_by_number(Arguments arguments) {
  return std::ranges::any_of(arguments.slice(0, std::min<size_t>(arguments.size(), 2)), [](const IValue& x) {
    if (!is_number(x) || x.isSymInt() || x.isSymFloat() || (x.isTensor() && is_wrapped(x.toTensor()))) return false;
    return !(x.isTensor() ? unwrap_number(x.toTensor()) : x.toScalar()).equal(0);
  });
}

Watch* follow(Node& node, Arguments arguments, int unseen, bool goes_far = false);

Watch* find_or_follow(Node* node, int unseen) {
  if (Watch* found = watch_of(node); found || !node || unseen == 0) return found;
  const bool is_recent =
      node->sequence_nr() >= first_forward_node && node->sequence_nr() + 64 > at::sequence_number::peek();
  return is_recent && !as_ours(*node) && node->thread_id() == at::RecordFunction::currentThreadId()
             ? follow(*node, {}, unseen - 1)
             : nullptr;
}

// The watches behind the edges of a node, and what holds for any of them.
struct Producers {
  Producers(const Node& node, int unseen) {
    for (const Edge& edge : node.next_edges()) {
      const Watch* x = all.emplace_back(find_or_follow(edge.function.get(), unseen));
      connected += edge.is_valid();
      if (!x) continue;
      ++watched, reach = std::max(reach, x->reach);
      is_known |= x->is_known, is_lasting |= x->is_lasting, wants_witnesses |= x->wants_witnesses;
      follows_length |= x->follows_length, follows_direction |= x->follows_direction, has_weight |= x->is_weight;
      has_subclass |= x->node.input_metadata(edge.input_nr).is_tensor_subclass();
    }
  }

  c10::SmallVector<Watch*, 2> all;
  int watched = 0, connected = 0, reach = 0;
  bool is_known = false, is_lasting = false, wants_witnesses = false;
  bool follows_length = false, follows_direction = false, has_weight = false, has_subclass = false;
};

bool is_elementwise(NodeKind kind) {
  return (kind != kOpaque && kind <= kSubtract) || kind == kMask || kind == kProduct || kind == kQuotient ||
         kind == kSquare || kind == kElementwise || kind == kWithPole;
}

// In what the sources reach. A smooth factor that vanishes does so like x, which outweighs the slope of any finite
// value. So it counts as a mask.
bool is_linear_in(NodeKind kind, const Producers& behind) {
  if (kind == kProduct || kind == kMatrixProduct)
    return behind.has_weight || (behind.follows_direction ? behind.connected : behind.watched) < 2;
  if (kind == kQuotient) return behind.all.size() < 2 || !behind.all[1];
  return kind != kOpaque && kind < kProduct;
}

int cost_of(NodeKind kind, bool is_linear) {
  if (is_elementwise(kind)) return 1;
  return kind == kMove || kind == kOpaque ? kCostOfMove : is_linear ? kCostOfLinearMap : kCostOfRows;
}

// A mask within a custom Function then gives NaN. That is needless after a length or a dropped slope, and a compiler
// sees into the Function.
bool passes_functions(const Producers& behind) {
  return behind.is_lasting || (!behind.is_known && !behind.has_subclass && !is_compiling());
}

// Gives the node a Watch if it is within the reach of a source, or with `goes_far` anywhere behind a lasting one.
GRADOPS_RARE Watch* follow(Node& node, Arguments arguments, int unseen, bool goes_far) {
  const Producers behind(node, unseen);
  Watch* const found = goes_far ? watch_of(&node) : nullptr;
  const bool is_up_to_date = found && found->is_lasting && found->producers == behind.all;
  if (goes_far ? !behind.is_lasting || is_up_to_date : behind.reach == 0) return found;
  const NodeKind kind = kind_of(node);
  if (kind == kOpaque && !passes_functions(behind)) return nullptr;

  const bool is_linear = is_linear_in(kind, behind);
  const int cost = cost_of(kind, is_linear);
  const bool is_near = cost <= behind.reach;
  const bool keeps_places = is_elementwise(kind) && kind != kMask && !(traits_of(node) & kMovesGradients) &&
                            (kind != kProduct || !is_linear || scales_by_number(arguments));
  const bool has_hooks = !goes_far && at::SavedTensorDefaultHooks::get_hooks();
  const bool reads_saved = !keeps_places && kind != kMove && kind != kOpaque && !as_ours(node);
  // A subclass may hold shards, and the witnesses of any other op would have to travel between them.
  const bool is_local = is_elementwise(kind) || !node.input_metadata(0).is_tensor_subclass() || is_compiling();
  if ((!is_near && !goes_far) || (reads_saved && has_hooks && !behind.is_lasting) || !is_local) return found;

  Watch& watch = found ? *found : add_watch(node);
  if (behind.is_lasting) make_lasting(watch);
  watch.producers = behind.all, watch.reach = std::max(watch.reach, behind.reach - cost);
  watch.may_vanish = !is_linear, watch.keeps_places = keeps_places;
  watch.may_be_hooked = reads_saved && (has_hooks || arguments.empty());
  watch.weighs = !is_near && weighs_entries(node);
  watch.is_weight = watch.weighs ? node.num_outputs() == 1
                                 : behind.has_weight && behind.watched == 1 && is_linear && cost < kCostOfRows;
  watch.is_known |= behind.is_known, watch.wants_witnesses |= behind.wants_witnesses;
  watch.follows_length |= behind.follows_length, watch.follows_direction |= behind.follows_direction;
  // Its operand may be infinite.
  watch.lacks_zero_rule |= watch.is_known && is_near && is_elementwise(kind) && kind > kMask && !as_ours(node);
  if (watch.may_vanish) note_vanishing(watch);
  if (watch.follows_direction && behind.watched > 1 && is_near) restore_lengths(watch);
  return &watch;
}

GRADOPS_RARE void keep_replay(Watch& watch, const pointwise::Rule& rule, Arguments arguments, const Tensor& output) {
  if (!watch.is_known || rule.info.selects || !is_readable(output)) return;
  const at::AutoDispatchBelowAutograd guard;  // outside an op, a shallow copy counts as `.data`
  Replay replay{
      rule.output_of ? rule.output_of : &rule, arguments.vec(), {}, {}, output.tensor_data(), output._version()};
  int edge = 0;
  for (IValue& x : std::span(replay.arguments).first(rule.info.operand_count())) {
    replay.edges.push_back(x.isTensor() ? edge : -1);
    edge += x.isTensor() || as_ours(watch.node);
    if (x.isTensor() && (x.toTensor().is_inference() || is_wrapped(x.toTensor()) || x.toTensor().is_complex())) return;
    // An op in place has overwritten its first operand.
    replay.versions.push_back(!x.isTensor() ? 0 : x.toTensor().is_same(output) ? -1 : x.toTensor()._version());
    if (x.isTensor()) x = is_number(x) ? IValue(unwrap_number(x.toTensor())) : IValue(x.toTensor().tensor_data());
  }
  watch.replay = std::move(replay);
}

// None if the numbers cannot be seen.
std::optional<bool> has_singular_entry(const Singularity& singularity, Arguments arguments, const Tensor& output) {
  const IValue& operand = arguments[singularity.operand];
  const bool is_float = operand.isTensor() && operand.toTensor().is_floating_point();
  switch (singularity.sign) {
    case kValueOfZero:
      return has_entry(output, kZero);
    case kZeroOrInfinite:
      return has_entry(output, {math::kInfinity, 0});
    case kOperandOfOne:
      return is_float && !operand.toTensor().is_same(output) ? has_entry(operand.toTensor(), {1, 1}) : std::nullopt;
    case kOrigin:
      return is_float ? has_entry(operand.toTensor(), kZero) : false;
    case kNotFiniteValue:
      return scales_by_number(arguments.slice(1)) ? false : has_entry(output, kNotFinite);
    default:
      return has_entry(output, kInfinite);
  }
}

bool is_transformed(const Tensor& x) { return is_wrapped(x) || has_tangent(x); }

// Whether forward mode or torch.func will differentiate the gradient of x.
GRADOPS_RARE bool is_differentiated_by_transform(const Tensor& x) {
  return is_transformed(x) && std::popcount<uint64_t>(levels_of(x) & ~kIsBatched) > 1;
}

// `is_exposed` says that it has singular entries whose slopes no earlier mask drops.
GRADOPS_RARE void begin(Watch& watch, const pointwise::Rule* rule, const Singularity& singularity, bool is_known,
                        bool is_exposed, const Tensor& output) {
  static const pointwise::Rule &sqrt = graph::rule_named("sqrt"), &rsqrt = graph::rule_named("rsqrt"),
                               &log = graph::rule_named("log");
  const pointwise::Rule* own = rule && rule->output_of ? rule->output_of : rule;
  const bool is_of_square = (own == &sqrt || own == &rsqrt) && is_squared_length(watch.node.next_edge(0));
  const bool is_angle = singularity.sign == kOrigin;
  watch.singularity = &singularity, watch.is_known |= is_known;
  watch.is_length = is_of_square && own == &sqrt, watch.follows_length |= watch.is_length;
  watch.is_loud_at_origin = watch.is_length && is_known && is_differentiated_by_transform(output);
  watch.follows_direction |= is_angle || (is_known && singularity.sign == kNotFiniteValue && *has_entry(output, kNan));
  if (is_known && !is_of_square && !is_angle) is_exposed ? make_lasting(watch) : make_dropped(watch);
  // A squared length has no slope at 0, so a first derivative needs no limit there.
  watch.wants_witnesses |= !is_angle && (is_known || !is_of_square);
  const bool is_root = singularity.sign == kValueOfZero || own == &log;
  watch.reach = std::max(watch.reach, is_exposed ? kReachIfKnown : is_root ? kReachOfRoot : kReachOfOthers);
}

bool is_polynomial(const pointwise::RuleOp& op, Arguments arguments) {
  if (!op.rule.shortcut || !(arguments[1].isDouble() || arguments[1].isInt())) return false;
  const double exponent = arguments[1].toScalar().toDouble();
  return exponent >= 1;
}

constexpr Singularity kPoleOfGraph{kInfiniteValue};

// The rule whose value the call computes, if any, and where that is singular.
std::pair<const pointwise::Rule*, const Singularity*> source_in(const pointwise::RuleOp* op, Arguments arguments) {
  if (!op || op->is_backward()) return {};
  const pointwise::Rule *shortcut = op->shortcut_for(arguments), *rule = shortcut ? shortcut : &op->rule;
  return {rule, is_polynomial(*op, arguments) ? nullptr : singularity_of(*rule)};
}

GRADOPS_HOT void watch_node(OpNode& node, Arguments arguments, const Tensor& output) {
  const pointwise::RuleOp* op = as_rule_op(node.op());
  const auto [rule, of_rule] = source_in(op, arguments);
  const bool is_graph_with_pole = !op && !node.is_regular && node.num_inputs() == 1 && traits_of(node) & kHasSource;
  const bool is_loop = !op && node.op().hides_source();
  const Singularity* singularity = is_graph_with_pole || is_loop ? &kPoleOfGraph : of_rule;
  if (singularity || (!op && is_watching())) note_pole(node);
  const bool saturates = from_output_of(node.op());
  if (saturates && !is_in_derivative()) {
    Watch* found = !output.is_meta() && is_watching() ? follow(node, arguments, kMostUnseen) : nullptr;
    Watch& watch = found ? *found : add_watch(node);
    // A reentrant checkpoint has a backward pass of its own, which cannot see what follows the checkpoint. Ask now.
    watch.saturates = true, watch.may_be_exact = !follows_pole();
  }
  static const pointwise::Rule& hypot = graph::rule_named("hypot");
  if ((rule == &hypot || (!op && is_transformed(output) && takes_length(node.op()))) &&
      has_entry(output, kZero) == true && !is_in_derivative()) {
    if (is_watching()) follow(node, arguments, kMostUnseen);
    Watch& watch = watch_for(node);
    watch.is_hypot = rule, watch.is_loud_at_origin = is_differentiated_by_transform(output);
    if (rule) keep_replay(watch, hypot, arguments, output);
    if (watch.is_loud_at_origin)
      watch.is_known = watch.wants_witnesses = true, watch.reach = std::max(watch.reach, kReachIfKnown);
    return;
  }
  if ((!singularity && !is_watching()) || output.is_meta() || is_in_derivative()) return;
  const std::optional<bool> is_singular = is_loop       ? std::nullopt
                                          : singularity ? has_singular_entry(*singularity, arguments, output)
                                                        : false;
  Watch* watch = saturates ? watch_of(&node) : is_watching() ? follow(node, arguments, kMostUnseen) : nullptr;
  const bool is_exposed = is_singular == true && !(op && are_slopes_dropped(node, *op, arguments, output));
  if (is_singular != false)
    begin(*(watch = watch ? watch : &add_watch(node)), rule, *singularity, is_singular.has_value(), is_exposed, output);
  if (watch && rule) keep_replay(*watch, op->rule, arguments, output), note_power(*watch, op->rule, arguments);
}

[[maybe_unused]] const bool is_observing = (hooks.watch = watch_node, true);

}  // namespace

Watch* watch_of(const Node* node) {
  if (!node) return nullptr;
  if (const OpNode* ours = as_ours(*node)) return static_cast<Watch*>(ours->filter.get());
  for (const auto& hook : node->post_hooks()) {
    if (is_a<Hook>(*hook)) return static_cast<const Hook&>(*hook).watch.get();
  }
  return nullptr;
}

Watch& watch_for(Node& node) {
  Watch* found = watch_of(&node);
  return found ? *found : add_watch(node);
}

void watch_call(const Tensor& output, const pointwise::Rule* rule, Arguments arguments) {
  Node* node = output.defined() && is_recorded(output) ? output.grad_fn().get() : nullptr;
  if (!node || as_ours(*node) || watch_of(node) || output.is_meta() || is_in_derivative()) return;
  Watch* watch = follow(*node, arguments, kMostUnseen);
  if (watch && rule) keep_replay(*watch, *rule, arguments, output), note_power(*watch, *rule, arguments);
}

void follow_far(Node& node, bool has_inner_inputs) {
  follow(node, {}, 0, /*goes_far=*/true);
  Watch* watch = watch_of(&node);
  if (watch && watch->is_dropped && (has_inner_inputs || is_hooked_before_mask(node))) make_lasting(*watch);
}

void watch_checkpoint(Node& node) {
  Watch& watch = watch_for(node);
  make_lasting(watch), watch.is_known = watch.wants_witnesses = true;
}

bool may_be_singular(const KernelOp& op, Arguments arguments, const Tensor& output) {
  const auto [rule, singularity] = source_in(as_rule_op(op), arguments);
  return singularity ? may_be_singular(*rule, arguments, output) : op.hides_source() || traits_of(op) & kHasSource;
}

bool may_be_singular(const pointwise::Rule& rule, Arguments arguments, const Tensor& output) {
  const Singularity* singularity = singularity_of(rule);
  return singularity && singularity->sign != kOrigin && has_singular_entry(*singularity, arguments, output) != false;
}

void lend_zero_rule(Node* node) {
  const NodeKind kind = node && !as_ours(*node) && !is_in_derivative() ? kind_of(*node) : kOpaque;
  const bool has_factors = kind == kProduct && std::ranges::all_of(node->next_edges(), &Edge::is_valid);
  const bool has_divisor =
      kind == kQuotient && node->num_outputs() > 1 &&
      (node->next_edge(1).is_valid() || at::isComplexType(c10::typeMetaToScalarType(node->input_metadata(0).dtype())));
  if (!has_factors && !has_divisor && kind != kSquare && kind != kElementwise && kind != kWithPole && kind != kLoss)
    return;
  Watch& watch = watch_for(*node);
  watch.lacks_zero_rule = watch.wants_witnesses = true;
  watch.reach = std::max(watch.reach, kReachOfOthers);
}

bool flatten_length(const Tensor& root) {
  Watch* watch = root.requires_grad() ? watch_of(root.grad_fn().get()) : nullptr;
  return watch && (watch->is_flat_at_zero = watch->is_length);
}

void watch_direction(const Tensor& x, const Tensor& entries) {
  Watch& watch = watch_for(*x.grad_fn());
  watch.origins = entries, watch.follows_direction = watch.wants_witnesses = true;
  watch.reach = std::max(watch.reach, kReachOfRoot);
}

}  // namespace gradops::ops::singular
