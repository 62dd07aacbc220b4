// How the calls of elementwise ops, torch's and our own, read as steps on a tape.
#pragma once

#include "ops/fuse/tape.h"

namespace gradops::ops::fuse {

// A call whose tensors are on the tape.
struct Site {
  // An operand or a number.
  Step operator[](size_t position) const;
  double number(size_t position) const { return arguments[position].toScalar().toDouble(); }
  // Likewise, but a number is rounded to the type, as torch does before it compares or selects.
  Step rounded(size_t position) const;
  // A half that a run has yet to round is rounded too, since the answer of a comparison or a floor may depend on that.
  Step stored(size_t position) const;

  Arguments given;                      // as the op got them
  Arguments arguments;                  // with None for each operand, and a number for a wrapped one
  c10::ArrayRef<Value::Operand> nodes;  // of the operands
  at::ScalarType type;                  // that the operands promote to
  bool is_exact;                        // the patch in force has exact tails
};

struct Translation {
  enum Kind {
    kOneType,     // floats of one type
    kPromoting,   // floats of any types
    kWithMasks,   // and bools, if the result is a float
    kComparison,  // floats of one type, and the result is a bool
    kLogic,       // bools
    kCast,        // the second argument is the type of the result
    kDetach,
    kSum,  // the arguments are the tensor, perhaps the dimensions and keepdim, and a type
    kMean,
  };

  Kind kind;
  // None if the call is to run as it is. It must decline every call at which torch would raise.
  std::function<std::optional<Step>(const Site&)> steps;
  bool is_contiguous = false;  // the result, whatever the operands are
};

std::optional<Translation> translation_of(const c10::OperatorHandle& op);
// Of a call of `_graph`, whose arguments are the graph's inputs.
std::optional<Translation> translation_of(const pointwise::GraphOp& op);

// Whether the op is a composite that only calls elementwise ops, or returns its operand.
bool is_spelling(const c10::OperatorHandle& op);

}  // namespace gradops::ops::fuse
