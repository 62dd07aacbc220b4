// The elementwise calls of a fused function that have yet to run.
#pragma once

#include "ops/autograd/relay.h"
#include "ops/graph/arithmetic.h"
#include "ops/patch/stabilize/record.h"
#include "ops/pointwise/graph_op.h"

namespace gradops::ops::fuse {

using graph::Node;

// All that a plan may know of a value. Its bytes are a part of the plan's key, so it has no padding.
struct Traits {
  graph::Sum sum;
  uint64_t formula = 0;  // of an input: the hash of its record, if it has one with a function
  int node = 0;
  int shape = 0, domain = 0;  // among the tape's shapes: its own, and that before the sum
  int history = 0;            // of an input: the same for those that come from one autograd node, and 0 for a leaf
  uint8_t rank = 0;           // of the domain
  at::ScalarType type = at::kFloat;
  bool is_input = false, requires_grad = false;
  bool is_double = false;     // the call computes in float64
  bool is_blind = false;      // its numbers cannot be looked at without a wait
  bool is_wanted = false;     // the program can still reach it, or its gradient
  bool is_passed_on = false;  // to an op that may go on with its formula
};
static_assert(std::has_unique_object_representations_v<Traits>);

// A tensor that the calls take, or the result of one.
struct Value : Traits {
  Tensor tensor;  // of a result, once it is computed
  torch::autograd::Edge edge;

  uint32_t version = 0;  // of an input
  int uses = 0;          // as an operand
  int detached = -1;     // the node that stops its gradient, if there is one

  // The call as it was written, with None for each operand.
  std::optional<c10::OperatorHandle> op;
  pointwise::GraphOp::Pointer graph;  // in place of the op
  c10::SmallVector<IValue, 3> arguments;
  struct Operand {
    int position, value;
  };
  c10::SmallVector<Operand, 3> operands;
  c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> pending{Tensor().getIntrusivePtr()};
  NodePointer<Relay> relay;
  int readers = 0;  // the edges of other relays to its own
};

struct Shape {
  c10::DimVector sizes;
  c10::Device device = at::kCPU;
};

// Its nodes are like a graph's, but an input may stand anywhere. The `constant` of an input is the number of its value,
// or -1 - k for the k-th run-time number.
struct Tape {
  int add(Node node) { return nodes.push_back(std::move(node)), nodes.size() - 1; }
  int constant(double value) { return add({.kind = Node::kConstant, .constant = value}); }
  // A constant if identities and shortcuts may look for it, and else a run-time number.
  int number(double value);
  int run_time_number(double value);
  int shape(c10::IntArrayRef sizes, c10::Device device);
  // Whether a node only negates another, or multiplies or divides it by a finite number other than 0.
  bool scales(int node, int other) const;
  void clear();

  std::vector<Node> nodes;
  std::vector<Value> values;
  std::vector<int> inputs;  // among the values
  std::vector<double> numbers;
  std::vector<Shape> shapes;
  size_t input_bytes = 0;
};

// Whether a node of a tape is a constant or a run-time number.
inline bool is_number(const Node& x) { return x.kind == Node::kConstant || (x.kind == Node::kInput && x.constant < 0); }

// Arithmetic that adds nodes to a tape.
class Step : public graph::Arithmetic<Step> {
 public:
  Step(double number) : Arithmetic(number) {}
  static Step of_node(int node);
  int node() const { return is_constant() ? tape->number(constant()) : node_; }
  // For a call whose nodes begin at `first`. Each value has a node of its own, so any other gets a copy.
  int own_node(int first) const;

  // Takes the rule's operands, and then its parameters.
  static Step value(const graph::Rule& rule, c10::ArrayRef<Step> arguments);
  static Step value(const char* rule, std::initializer_list<Step> arguments) {
    return value(graph::rule_named(rule), arguments);
  }

  static inline thread_local Tape* tape = nullptr;

 private:
  Step() = default;
  int node_ = 0;
};

}  // namespace gradops::ops::fuse
