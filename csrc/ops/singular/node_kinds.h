// What an autograd node does to a gradient, whether the node is torch's or ours.
#pragma once

#include "ops/autograd/node.h"
#include "ops/pointwise/rule_op.h"

namespace gradops::ops::singular {

using torch::autograd::Edge, torch::autograd::Node;

enum class NodeKind {
  kOpaque,  // a custom Function, a leaf, or anything else that must not run twice
  // These pass each entry on to the same place, scaled by a number.
  kCopy,
  kAdd,
  kSubtract,
  // These are linear, or linear in pieces.
  kMove,  // it saves nothing: a view, a sum, a concatenation
  kMask,  // it selects entry by entry
  kPick,  // it selects in some other way
  kProduct,
  kQuotient,
  kMatrixProduct,
  // The slopes of these may vanish.
  kSquare,
  kSquares,      // and a sum of them
  kElementwise,  // whose slopes have no pole
  kWithPole,     // elementwise too
  kLoss,         // elementwise with a pole, and perhaps summed
  kNormalising,  // along rows, with no pole
  kOther,
};

NodeKind kind_of(const Node& node);
NodeKind kind_of(const pointwise::Rule& rule);

// Of the node of a graph. Any other has none.
enum GraphTraits {
  kHasPole = 1,
  kHasSource = 2,
  kMovesGradients = 4,  // or drops some: it has a mask, a sum or several outputs
};
int traits_of(const Node& node);
int traits_of(const KernelOp& op);

bool takes_length(const KernelOp& op);
// Also as a product of a tensor with itself.
bool is_square(const Node& node);
// Whether it is a softmax or attention.
bool weighs_entries(const Node& node);
// Whether it is torch's mm, bmm, addmm or baddbmm.
bool multiplies_matrices(const Node& node);

// Null unless the node is one of ours.
inline OpNode* as_ours(const Node& node) {
  return is_a<OpNode>(node) ? const_cast<OpNode*>(static_cast<const OpNode*>(&node)) : nullptr;
}

// Null unless it is the op of a rule.
inline const pointwise::RuleOp* as_rule_op(const KernelOp& op) {
  return is_a<pointwise::RuleOp>(op) ? static_cast<const pointwise::RuleOp*>(&op) : nullptr;
}

// Where a rule has an infinite slope.
struct Singularity {
  enum Sign {
    kInfiniteValue,
    kOverflow,     // an infinite value too, at an operand that is not a pole
    kValueOfZero,  // as for a root
    kZeroOrInfinite,
    kOperandOfOne,
    kNotFiniteValue,  // of a quotient, where 0 / 0 counts too
    kOrigin,          // of an angle, whose slope is 0 there by convention
  } sign;
  int operand = 0;  // the one that is singular
};

// Null if it has none. Only the value of a rule is asked about.
const Singularity* singularity_of(const pointwise::Rule& rule);

// Whether the edge leads to a sum of squares, or to a squared distance from a matrix product. Where such a tensor is 0,
// it is at its minimum, and so has no slope.
bool is_squared_length(const Edge& edge);

}  // namespace gradops::ops::singular
