// The number type of a rule's `curvature`: a constant, an input, or a pass of a rule on other symbols.
#pragma once

#include "ops/pointwise/arithmetic.h"
#include "ops/pointwise/rule_op.h"

namespace gradops::ops::pointwise {

class Symbol : public Arithmetic<Symbol> {
 public:
  struct Node {
    int input = -1;
    const char* refusal = nullptr;
    const Rule* rule = nullptr;
    GradMask grad_mask = rules::kForward;  // with one output
    std::vector<Symbol> arguments;         // those of the pass's op
  };

  Symbol(double constant) : Arithmetic(constant) {}
  explicit Symbol(Node node) : node_(std::make_shared<Node>(std::move(node))) {}

  // Null for a constant.
  const Node* node() const { return node_.get(); }

  // Raises once it is needed.
  static Symbol unsupported(const char* message) { return Symbol({.refusal = message}); }
  static Symbol value(const char* rule, std::vector<Symbol> arguments);
  static Symbol slope(const char* rule, int operand, std::vector<Symbol> arguments);

  // direction * the derivative of this in its node's k-th argument, under the zero rule. Both modes take this.
  Symbol times_derivative(size_t k, const Symbol& direction) const;

  friend Symbol operator<(const Symbol& a, const Symbol& b) { return value("_less", {a, b}); }
  friend Symbol operator>(const Symbol& a, const Symbol& b) { return b < a; }
  friend Symbol operator==(const Symbol& a, const Symbol& b) { return value("_equal", {a, b}); }
  friend Symbol select(const Symbol& holds, const Symbol& a, const Symbol& b) {
    return value("_select", {holds, a, b});
  }

 private:
  std::shared_ptr<const Node> node_;
};

}  // namespace gradops::ops::pointwise
