// How the calls of torch's ops read as terms.
#pragma once

#include <map>

#include "ops/patch/stabilize/term.h"

namespace gradops::ops::stabilize {

// None if this overload has no argument of that name.
IValue argument_named(const c10::OperatorHandle& op, Arguments arguments, std::string_view name);

// A recorded call, with a term for each operand.
struct Site {
  // An operand or a number.
  Term operator[](size_t position) const;
  IValue find(std::string_view name) const { return argument_named(record.op, record.arguments, name); }
  Dims along() const;

  const Record& record;
  Terms operands;
};

struct Reading {
  enum Role {
    kContinues,  // recorded only after a function
    kScales,     // also recorded on its own, if it has a number or is a product
    kFunction,   // always recorded, and holds its operands, which patterns take as their variables
    kMarks,      // always recorded, but holds nothing: a pattern can use only its result
    kEnds,       // never recorded
  };

  Term (*term)(const Site&);
  Role role = kContinues;
  bool may_complete = false;  // a formula
  bool saves = false;         // torch's op saves its operands for the backward pass
  bool takes_numbers = false;
  bool only_scales = false;     // if its second operand is a number. That completes nothing
  bool takes_products = false;  // it is recorded after a plain product too
  bool reduces = false;         // an entry of its result depends on many of its operands'
  bool only_moves_first = false, is_view = false, joins = false;
  bool is_sum = false;  // or a mean
  bool is_square = false, has_pole = false;
  bool needs_patch = false;  // of an op of gradops: it begins a formula only under a patch
  bool has_outputs = false;  // several, which all get records
  // Whether a call with these arguments is the function that `term` gives. Null if all are.
  bool (*accepts)(const c10::OperatorHandle&, Arguments) = nullptr;
  const Head* inverse = nullptr;  // of a function whose slope torch takes from its result
  // The one for a call whose two operands are the same, or with the exponent 2.
  const Reading* of_square = nullptr;
};

// By the overloads of ATen's ops, as "name" or "name.overload", and by the names of gradops' own ops.
const std::map<std::string, Reading>& readings();

// How far a term goes. kHopeful checks nothing, and its term cannot be evaluated. kShallow stops at the held operands
// of inner functions, which saves most of the time where a pattern is known to have only variables there.
enum class Depth { kFull, kHopeful, kShallow };

// The call as a term. An operand that has a record is a held node only if `keeps` says so.
Term term_of(const Record& record, c10::function_ref<bool(const Operand&)> keeps, Depth depth);
Term term_of(const Record& record, const Operand& operand, c10::function_ref<bool(const Operand&)> keeps, Depth depth);
// Whether such a term goes on into the operand's own record.
bool looks_behind(const Record& record, const Operand& operand, bool is_held, Depth depth);

}  // namespace gradops::ops::stabilize
