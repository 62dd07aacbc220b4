// Tells the zero of a mask from a zero that a vanishing slope made. docs/architecture.md says how.
//
// A *source* is an op that may meet an infinite slope. The autograd nodes that follow it get a Watch too. In the
// backward pass each of those hands *witnesses* back towards the source: tensors that are not 0 at the entries that a
// gradient would reach if no slope vanished. Such an entry is *live*, and the zero rule does not hold for it.
#pragma once

#include <mutex>

#include "ops/core/layout.h"
#include "ops/singular/node_kinds.h"

namespace gradops::ops::singular {

// A call of a rule, kept so that a limit can run it again near a singular point.
struct Replay {
  const pointwise::Rule* rule;
  Stack arguments;  // the operands and the parameters
  c10::SmallVector<int64_t, 3> versions;
  c10::SmallVector<int, 3> edges;  // of each operand, or -1 for a number
  Tensor value;
  int64_t version_of_value;
};

// A hook of gradops' own on an autograd node.
struct OwnHook : torch::autograd::FunctionPostHook {
  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs&) const override {}
};

class Watch;
struct Visit;

// What one node hands to the node behind one of its edges.
struct Flow {
  static constexpr int kNextPass = -1;
  static constexpr uint32_t kOrigins = UINT32_MAX;  // as the input: it tells a square where its sum's root is loud
  int backward_pass;
  uint32_t input;  // of the node that receives it
  Tensor gradient;
  Tensors witnesses;
  bool is_covered;                    // the witnesses are not 0 wherever the gradient is not
  std::shared_ptr<const Visit> from;  // if that node has a Replay
};
using Flows = c10::SmallVector<Flow, 1>;

struct Visit {
  const Watch& watch;
  Tensor grad;
  Flows inflows;
  int depth;
};

// A multiple of a power of a length that is loud at the origin. Beyond the square, it has no curvature there.
struct PowerOfLength {
  const Watch* length = nullptr;
  double exponent = 0;
};

class Watch final : public BackwardFilter {
 public:
  explicit Watch(Node& node) : node(node), kind(kind_of(node)) {}

  Tensors backward(const Derivative& derivative, const Tensors& grads, Context& context) override;
  BackwardFilter* stand_in() override;
  // The same for a node of torch's, once that has run.
  void after(const variable_list& grads, variable_list& results);
  // Adds a flow for the backward pass that it names.
  void receive(Flow flow);
  // While the node runs: what shows the live entries of a tensor that it has made from its gradients.
  Tensors witnesses_for(const Tensor& x);

  Node& node;
  const NodeKind kind;
  c10::SmallVector<Watch*, 2> producers;  // behind each edge, or null. The edges keep them alive
  int reach = 0;                          // what the nodes that follow may cost, together
  bool is_known = false;                  // a source up to here was seen to have singular entries
  bool is_lasting = false;                // it is no length or angle, so it is followed beyond its reach
  bool may_be_hooked = false;             // its saved tensors may come from hooks
  bool weighs = false;                    // it is a softmax or attention beyond the reach, whose weights of 0 are masks
  bool is_weight = false;                 // its result is linear in such weights
  bool wants_witnesses = false;           // for itself, or to hand them on
  bool may_vanish = false;                // so its own incoming gradient is a witness
  bool precedes_vanishing = false;        // a node that follows it may vanish
  bool keeps_places = false;              // so witnesses pass through it unchanged
  // What a source up to here is at the origin. In a product, these may cancel each other's kinks.
  bool follows_length = false, follows_direction = false;

  const Singularity* singularity = nullptr;      // of a source
  bool is_dropped = false;                       // its infinite slopes, by a mask before it. See dropped.h
  bool is_length = false;                        // the root of a squared length
  bool is_hypot = false;                         // with an entry at the origin
  bool is_loud_at_origin = false;                // a length with such an entry, whose curvature cannot be found
  bool is_flat_at_zero = false;                  // then its slope counts as 0 there
  bool lacks_zero_rule = false;                  // a node of torch's, which is to get it
  bool saturates = false, may_be_exact = false;  // see poles.h
  Tensor origins;                                // of a direction: the entries at which its vector is 0
  std::optional<Replay> replay;
  PowerOfLength power;

 private:
  using Probe = c10::function_ref<Tensors(const Tensors&)>;
  Flows take_inflows(c10::ArrayRef<Tensor> grads);
  void hand_on(const Tensors& grads, const Tensors& results, Flows inflows, Probe probe);

  std::mutex mutex_;  // several backward passes may run at once
  Flows inflows_;
};

// Null if the node has none.
Watch* watch_of(const Node* node);

// Adds one if it has none.
Watch& watch_for(Node& node);

// Whether any node has a Watch. If not, only a source needs to be looked at.
inline std::atomic<int64_t> live_watches = 0;
inline bool is_watching() { return live_watches.load(std::memory_order_relaxed) > 0; }

// After a call of an op of torch's, with one of its outputs. `rule` computes the same from those arguments, or is null.
void watch_call(const Tensor& output, const pointwise::Rule* rule, Arguments arguments);
// Before a backward pass, for each node after those behind its edges: follows a lasting source however far it is.
// `has_inner_inputs` says that the pass returns the gradient of a tensor that is no leaf.
void follow_far(Node& node, bool has_inner_inputs);
// Makes a lasting source of a checkpoint, whose ops will be recorded only in its backward pass.
void watch_checkpoint(Node& node);
// Gives the zero rule to an elementwise node of torch's, for each operand that has the shape of its output.
void lend_zero_rule(Node* node);
// False if the rule is no source, or if this call is seen to have no singular entry.
bool may_be_singular(const pointwise::Rule& rule, Arguments arguments, const Tensor& output);
// The same for any op of ours.
bool may_be_singular(const KernelOp& op, Arguments arguments, const Tensor& output);
// If `root` is the root of a squared length and may be 0, gives it the slope 0 there. Returns whether it did.
bool flatten_length(const Tensor& root);
// x is the direction of a vector, and has been given the slope 0 at these entries, where the vector is 0.
void watch_direction(const Tensor& x, const Tensor& entries);

inline bool is_usable(const Tensor& grad) {
  return grad.defined() && is_dense(grad) && !grad.is_nested() && !grad._is_zerotensor();
}

// Those of one input of a node.
Tensors witnesses_in(const Flows& flows, uint32_t input = 0);

}  // namespace gradops::ops::singular
