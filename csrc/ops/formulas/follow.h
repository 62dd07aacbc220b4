// Follows the formulas of a program through its calls of ATen's ops. docs/architecture.md says how.
#pragma once

#include "ops/formulas/python.h"
#include "ops/formulas/site.h"

namespace gradops::ops::formulas {

const Steps& all_steps();

// Set while audit() watches a call of this thread. Formulas are then found, even if none is rewritten.
inline thread_local bool is_observed = false;
// Set within the calls that follow() makes itself.
inline thread_local bool is_busy = false;

struct Followed {
  const c10::OperatorHandle& op;
  const std::vector<Step>& steps;
  Arguments arguments;
  bool is_ordinary;  // no subclass, transform, mode or tracer has to see the ops
  bool rewrites;
};

// The outputs, or none if the call has no part in any formula.
Tensors follow(const Followed& call);

}  // namespace gradops::ops::formulas
