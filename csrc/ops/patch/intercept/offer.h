// The decision whether gradops takes a call of an ATen op.
#pragma once

#include "ops/patch/routes/route.h"
#include "ops/singular/watch.h"

namespace gradops::ops::patch {

// All that a call costs while no patch is on.
inline bool is_all_quiet() {
  return is_idle() && !singular::is_watching() && stabilize::audits.load(std::memory_order_relaxed) == 0 &&
         stabilize::direct_records.load(std::memory_order_relaxed) == 0;
}

inline bool may_route() { return !is_idle() && !Unrouted::is_in_force; }

// Whether a call of this thread may follow a source, with or without a patch.
inline bool is_watched() { return singular::is_watching() && at::GradMode::is_enabled(); }
// After such a call. The arguments may be left out.
void watch(const Route& route, Arguments arguments, const Tensor& output);

// Which formulas are followed here: none, those that begin with gradops' own ops, all for audit(), or all to rescue
// them. Never those of torch's own backward formulas.
enum class Following { kNone, kDirect, kToObserve, kAll };
Following following();
// Ask before the call: once a tracer has seen a number, it cannot be told from a symbolic one.
bool can_follow(Arguments arguments);
// After a call of an op that has a reading. It may replace the first output.
void follow(const Route& route, Arguments arguments, Following which, Tensors& outputs);

struct Outcome {
  Tensors outputs;  // none if the call is left to torch
  // Whether the calls that torch's kernel makes must stay with torch too: the user has skipped the op, or torch's
  // backward formula counts on torch's own hidden outputs. That holds without grad too, so the values are the same.
  bool suppress_inner_routing;
};

// A trace records the call for later, when it may be differentiated. A batch is one of vmap.
enum class Occasion { kCall, kTrace, kBatch };

// `in_torch` runs only to give bad arguments their usual error.
Outcome offer(const Route& route, Arguments arguments, Occasion occasion, c10::function_ref<Tensors()> in_torch);

// In a trace, autocast has yet to run. It knows torch's op, and not the private op that would take its place.
bool awaits_autocast(const c10::OperatorHandle& aten);

}  // namespace gradops::ops::patch
