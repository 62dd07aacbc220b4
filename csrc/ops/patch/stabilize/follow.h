// Follows the formulas of a program through its calls of ATen's ops. docs/architecture.md says how.
#pragma once

#include "ops/patch/stabilize/python.h"
#include "ops/patch/stabilize/site.h"

namespace gradops::ops::stabilize {

const Steps& all_steps();

struct Followed {
  const c10::OperatorHandle& op;
  const StepsOfOp& steps;
  Arguments arguments;
  bool is_ordinary;  // no subclass, transform, mode or tracer has to see the ops
  bool rewrites;
  c10::function_ref<Tensors()> as_written;
};

inline bool may_follow(const StepsOfOp& steps, Arguments arguments) {
  const auto has_forms = [](const IValue& x) { return x.isTensor() && !forms_of(x.toTensor()).empty(); };
  return steps.has_source || has_forms(arguments[0]) || (arguments.size() > 1 && has_forms(arguments[1]));
}

// The outputs, or none if the call has no part in any formula.
Tensors follow(const Followed& call);

}  // namespace gradops::ops::stabilize
