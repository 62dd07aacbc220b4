// The one form of an elementwise expression. Each transform is a pass from a graph to a graph, in a file of its own.
#pragma once

#include <c10/core/ScalarType.h>
#include <c10/util/ArrayRef.h>

#include <array>
#include <deque>
#include <unordered_map>

#include "ops/graph/rule.h"

namespace gradops::ops::graph {

// They bound the time and the memory that any text can cost. Inputs and constants are no operations.
constexpr size_t kMostOperations = 100'000, kMostInputs = 4096, kMostOutputs = 4096;

struct Node {
  enum Kind : uint8_t {
    kInput,
    kConstant,
    kRule,          // one kernel with one output. The arguments are its inputs, and then its parameters
    kStopGradient,  // the value of its argument
    kCustom,        // the value of its first argument. n arguments follow, and then the partial in each of them
    kUnsupported,   // a derivative that a rule lacks. No finished graph has one
  };

  bool is_leaf() const { return kind <= kConstant; }
  // Of a rule: how many of the arguments are inputs of the kernel.
  int input_count() const { return rule->info.operand_count() + (grad_mask != rules::kForward); }

  Kind kind;
  std::vector<int> arguments;  // earlier nodes
  const Rule* rule = nullptr;
  GradMask grad_mask = rules::kForward;
  double constant = 0;
  const char* message = nullptr;  // of kUnsupported
};

// Bit d stands for the dimension -1 - d of the shape that the inputs broadcast to.
struct Sum {
  uint64_t summed = 0, dropped = 0;  // a summed dimension keeps the size 1, unless it is dropped
};

struct Output {
  int node;
  std::optional<c10::ScalarType> type;  // if it is not the float type that the inputs promote to
  Sum sum;
};

// Arguments come before their readers, so a pass is a loop and never recurses.
struct Graph {
  size_t input_count() const { return is_number.size(); }
  std::array<double, rules::kMostParameters> parameters_of(const Node& node) const;
  // Whether float32 cannot hold a parameter.
  bool needs_double() const;

  std::vector<bool> is_number;  // for each input: whether it is a run-time number, and not a tensor
  std::vector<Node> nodes;      // the inputs come first
  std::vector<Output> outputs;
};

// Makes each distinct node once. While it lives, this thread's symbols are its nodes.
class Builder {
 public:
  explicit Builder(std::vector<bool> is_number);
  Builder(const Builder&) = delete;
  ~Builder() { current_ = outer_; }
  static Builder& current() { return *current_; }

  int add(Node node);
  int constant(double value) { return add({.kind = Node::kConstant, .constant = value}); }
  const Node& operator[](int node) const { return nodes_[node]; }

  // The graph of the nodes that the outputs need. Raises if it is invalid or too large. With `sources`, it drops the
  // inputs that nothing reads, except the first, and lists those that it keeps.
  Graph finish(std::vector<Output> outputs, std::vector<int>* sources = nullptr) const;

 private:
  static inline thread_local Builder* current_ = nullptr;
  Builder* outer_;
  std::vector<bool> is_number_;
  std::deque<Node> nodes_;
  std::unordered_map<std::string, int> by_key_;
};

}  // namespace gradops::ops::graph
