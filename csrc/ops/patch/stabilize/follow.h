// Follows the formulas of a program through its calls. docs/architecture.md says how.
#pragma once

#include "ops/patch/stabilize/python.h"
#include "ops/patch/stabilize/readings.h"
#include "ops/patch/stabilize/rescue.h"

namespace gradops::ops::stabilize {

// A call that has run as written.
struct Followed {
  const c10::OperatorHandle& op;
  const Reading& reading;
  Arguments arguments;
  bool begins;   // it may begin a formula, and not only go on with one that a call of gradops' own op began
  bool rescues;  // or else only audit() wants to know
  bool is_direct = false;
  bool is_patched = false;
};

inline bool has_record(const Tensor& x) { return x.defined() && x.unsafeGetTensorImpl()->get_backend_meta(); }

// A quick test, before the arguments are even boxed.
inline bool may_begin(const Reading& reading) {
  return reading.role != Reading::kContinues && reading.role != Reading::kEnds;
}

// Gives the outputs their records, and may replace the first with a rescued one.
void follow(const Followed& call, Tensors& outputs);

// Tells audit() of a formula.
void observe(const RecordPointer& call, bool was_rescued, bool may_spoil_gradient);

}  // namespace gradops::ops::stabilize
