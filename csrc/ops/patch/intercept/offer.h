// The decision whether gradops takes a call of an ATen op.
#pragma once

#include "ops/patch/routes/route.h"
#include "ops/singular/watch.h"

namespace gradops::ops::patch {

// All that a call costs while no patch is on.
inline bool may_route() {
  return (!is_idle.load(std::memory_order_relaxed) || stabilize::is_observed) && !Unrouted::is_in_force;
}

// Whether a call of this thread may follow a source, with or without a patch.
inline bool is_watched() { return singular::is_watching() && at::GradMode::is_enabled(); }
// After such a call. The arguments may be left out.
void watch(const Route& route, Arguments arguments, const Tensor& output);

// Whether formulas are to be rewritten or observed here. Those of torch's own backward formulas are not.
bool follows_formulas();

struct Outcome {
  Tensors outputs;  // none if the call is left to torch
  // Whether the calls that torch's kernel makes must stay with torch too: the user has skipped the op, or torch's
  // backward formula counts on torch's own hidden outputs. That holds without grad too, so the values are the same.
  bool suppress_inner_routing;
};

// A trace records the call for later, when it may be differentiated.
// A part of a formula that has no route runs `in_torch`.
Outcome offer(const Route& route, Arguments arguments, bool is_traced, c10::function_ref<Tensors()> in_torch);

// In a trace, autocast has yet to run. It knows torch's op, and not the private op that would take its place.
bool awaits_autocast(const c10::OperatorHandle& aten);

}  // namespace gradops::ops::patch
