// The forward pass: finds the sources, and gives a Watch to the nodes that follow them.
#include "ops/singular/watch.h"

#include <ATen/SavedTensorHooks.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <span>

#include "ops/autograd/define.h"
#include "ops/autograd/modes.h"
#include "ops/core/python.h"
#include "ops/core/registration.h"
#include "ops/core/types.h"
#include "ops/pointwise/graph_op.h"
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
// The reach of a lasting watch sinks no lower. It then only hands on witnesses, which costs little.
constexpr int kLastingReach = kCostOfMove;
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
    --live_watches, lasting_sources -= done->is_lasting && done->singularity;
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

bool is_spent(const Watch& watch) { return watch.is_lasting && watch.reach == kLastingReach; }

Watch* follow(Node& node, Arguments arguments, int unseen);

Watch* find_or_follow(Node* node, int unseen) {
  if (Watch* found = watch_of(node); found || !node || unseen == 0) return found;
  const bool is_recent =
      node->sequence_nr() >= first_forward_node && node->sequence_nr() + 64 > at::sequence_number::peek();
  return is_recent && !as_ours(*node) && node->thread_id() == at::RecordFunction::currentThreadId()
             ? follow(*node, {}, unseen - 1)
             : nullptr;
}

// Gives the node a Watch if it is within the reach of a source.
GRADOPS_RARE Watch* follow(Node& node, Arguments arguments, int unseen) {
  c10::SmallVector<Watch*, 2> producers;
  int watched = 0, connected = 0, reach = 0;
  bool follows_direction = false, is_lasting = false;
  for (const Edge& edge : node.next_edges()) {
    Watch* producer = producers.emplace_back(find_or_follow(edge.function.get(), unseen));
    connected += edge.is_valid();
    if (!producer) continue;
    ++watched, reach = std::max(reach, producer->reach), follows_direction |= producer->follows_direction;
    is_lasting |= producer->is_lasting;
  }
  const NodeKind kind = reach > 0 ? kind_of(node) : kOpaque;
  if (kind == kOpaque && !is_lasting) return nullptr;

  // A smooth factor that vanishes does so like x, which outweighs the slope of any finite value. So it counts as a
  // mask.
  const bool is_product = kind == kProduct || kind == kMatrixProduct;
  const bool is_linear =
      is_product
          ? (follows_direction ? connected : watched) < 2
          : kind != kOpaque && (kind < kProduct || (kind == kQuotient && !(producers.size() > 1 && producers[1])));
  const bool is_elementwise = (kind != kOpaque && kind <= kSubtract) || kind == kMask || kind == kProduct ||
                              kind == kQuotient || kind == kSquare || kind == kElementwise || kind == kWithPole;
  const bool keeps_places = is_elementwise && kind != kMask && !(traits_of(node) & kMovesGradients) &&
                            (kind != kProduct || !is_linear || scales_by_number(arguments));
  const int cost = is_elementwise                     ? 1
                   : kind == kMove || kind == kOpaque ? kCostOfMove
                   : is_linear                        ? kCostOfLinearMap
                                                      : kCostOfRows;
  // A checkpoint hands out each saved tensor only once, so a node of torch's cannot run again.
  const bool can_probe =
      keeps_places || kind == kMove || kind == kOpaque || as_ours(node) || !at::SavedTensorDefaultHooks::get_hooks();
  // A subclass may hold shards, and the witnesses of any other op would have to travel between them.
  const bool is_local = is_elementwise || !node.input_metadata(0).is_tensor_subclass() || is_compiling();
  if (cost > reach || !can_probe || !is_local) return nullptr;

  Watch& watch = add_watch(node);
  watch.producers = producers, watch.is_lasting = is_lasting;
  watch.reach = std::max(reach - cost, is_lasting ? kLastingReach : 0);
  watch.may_vanish = !is_linear, watch.keeps_places = keeps_places, watch.follows_direction = follows_direction;
  for (const Watch* producer : producers) {
    if (!producer) continue;
    watch.is_known |= producer->is_known, watch.wants_witnesses |= producer->wants_witnesses;
    watch.follows_length |= producer->follows_length;
  }
  watch.lacks_zero_rule = watch.is_known && !is_spent(watch) && is_elementwise && kind > kMask &&
                          !as_ours(node);  // its operand may be infinite
  if (watch.may_vanish) note_vanishing(watch);
  if (watch.follows_direction && watched > 1) restore_lengths(watch);
  return &watch;
}

GRADOPS_RARE void keep_replay(Watch& watch, const pointwise::Rule& rule, Arguments arguments, const Tensor& output) {
  if (!watch.is_known || is_spent(watch) || rule.info.selects || !is_readable(output)) return;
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

GRADOPS_RARE void begin(Watch& watch, const pointwise::Rule* rule, const Singularity& singularity, bool is_known,
                        const Tensor& output) {
  static const pointwise::Rule &sqrt = graph::rule_named("sqrt"), &rsqrt = graph::rule_named("rsqrt"),
                               &log = graph::rule_named("log");
  const pointwise::Rule* own = rule && rule->output_of ? rule->output_of : rule;
  const bool takes_length = (own == &sqrt || own == &rsqrt) && is_squared_length(watch.node.next_edge(0));
  const bool is_angle = singularity.sign == kOrigin;
  watch.singularity = &singularity, watch.is_known |= is_known;
  watch.is_length = takes_length && own == &sqrt, watch.follows_length |= watch.is_length;
  watch.follows_direction |= is_angle || (is_known && singularity.sign == kNotFiniteValue && *has_entry(output, kNan));
  watch.is_lasting |= is_known && !takes_length && !is_angle;
  lasting_sources += watch.is_lasting;
  if (static std::atomic<bool> has_asked; watch.is_lasting && !has_asked.exchange(true)) watch_outputs();
  // A squared length has no slope at 0, so a first derivative needs no limit there.
  watch.wants_witnesses |= !is_angle && (is_known || !takes_length);
  const bool is_root = singularity.sign == kValueOfZero || own == &log;
  watch.reach = std::max(watch.reach, is_known ? kReachIfKnown : is_root ? kReachOfRoot : kReachOfOthers);
}

bool is_polynomial(const pointwise::RuleOp& op, Arguments arguments) {
  if (!op.rule.shortcut || !(arguments[1].isDouble() || arguments[1].isInt())) return false;
  const double exponent = arguments[1].toScalar().toDouble();
  return exponent >= 1;
}

GRADOPS_HOT void watch_node(OpNode& node, Arguments arguments, const Tensor& output) {
  const auto* op = is_a<pointwise::RuleOp>(node.op()) ? static_cast<const pointwise::RuleOp*>(&node.op()) : nullptr;
  const pointwise::Rule* rule = op && !op->is_backward() ? &op->rule : nullptr;
  if (const pointwise::Rule* shortcut = rule ? op->shortcut_for(arguments) : nullptr) rule = shortcut;
  static constexpr Singularity kPoleOfGraph{kInfiniteValue};
  const bool is_graph_with_pole = !op && !node.is_regular && node.num_inputs() == 1 && traits_of(node) & kHasSource;
  const bool is_loop = !op && node.op().hides_source();
  const Singularity* singularity = is_graph_with_pole || is_loop            ? &kPoleOfGraph
                                   : rule && !is_polynomial(*op, arguments) ? singularity_of(*rule)
                                                                            : nullptr;
  if (singularity || (!op && is_watching())) note_pole(node);
  const bool saturates = from_output_of(node.op());
  if (saturates && !is_in_derivative()) {
    Watch* found = !output.is_meta() && is_watching() ? follow(node, arguments, kMostUnseen) : nullptr;
    Watch& watch = found ? *found : add_watch(node);
    // A reentrant checkpoint has a backward pass of its own, which cannot see what follows the checkpoint. Ask now.
    watch.saturates = true, watch.may_be_exact = !follows_pole();
  }
  static const pointwise::Rule& hypot = graph::rule_named("hypot");
  if (rule == &hypot && is_readable(output) && *has_entry(output, kZero) && !is_in_derivative()) {
    Watch* found = is_watching() ? follow(node, arguments, kMostUnseen) : nullptr;
    (found ? *found : add_watch(node)).is_hypot = true;
    if (found) keep_replay(*found, hypot, arguments, output);
    return;
  }
  if ((!singularity && !is_watching()) || output.is_meta() || is_in_derivative()) return;
  const std::optional<bool> is_singular = is_loop       ? std::nullopt
                                          : singularity ? has_singular_entry(*singularity, arguments, output)
                                                        : false;
  Watch* watch = saturates ? watch_of(&node) : is_watching() ? follow(node, arguments, kMostUnseen) : nullptr;
  if (is_singular != false)
    begin(*(watch = watch ? watch : &add_watch(node)), rule, *singularity, is_singular.has_value(), output);
  if (watch && rule) keep_replay(*watch, op->rule, arguments, output);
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

void watch_call(const Tensor& output, const pointwise::Rule* rule, Arguments arguments) {
  Node* node = output.defined() && is_recorded(output) ? output.grad_fn().get() : nullptr;
  if (!node || as_ours(*node) || watch_of(node) || output.is_meta() || is_in_derivative()) return;
  Watch* watch = follow(*node, arguments, kMostUnseen);
  if (watch && rule) keep_replay(*watch, *rule, arguments, output);
}

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  define_composite(library, "_watch(Tensor output) -> ()", [](const Stack& given) {
    const at::AutoGradMode grad_mode(true);
    if (is_watching()) watch_call(given[0].toTensor(), nullptr, {});
    return Stack();
  });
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
  Watch* found = watch_of(node);
  Watch& watch = found ? *found : add_watch(*node);
  watch.lacks_zero_rule = watch.wants_witnesses = true;
  watch.reach = std::max(watch.reach, kReachOfOthers);
}

bool flatten_length(const Tensor& root) {
  Watch* watch = root.requires_grad() ? watch_of(root.grad_fn().get()) : nullptr;
  return watch && (watch->is_flat_at_zero = watch->is_length);
}

void watch_direction(const Tensor& x, const Tensor& entries) {
  Watch* found = watch_of(x.grad_fn().get());
  Watch& watch = found ? *found : add_watch(*x.grad_fn());
  watch.origins = entries, watch.follows_direction = watch.wants_witnesses = true;
  watch.reach = std::max(watch.reach, kReachOfRoot);
}

}  // namespace gradops::ops::singular
