// A call, as the end of a formula that an identity matches.
#pragma once

#include <set>

#include "ops/patch/stabilize/identities.h"
#include "ops/patch/stabilize/readings.h"

namespace gradops::ops::stabilize {

// Set while audit() watches a call of this thread. Formulas are then found, even if none is rescued.
inline thread_local bool is_observed = false;
inline std::atomic<int> audits = 0;  // the threads in which it is

// A formula that a call has completed.
struct Formula {
  // Null if the call completes none, or if a tensor that the stable form needs is gone.
  static std::shared_ptr<Formula> of(RecordPointer call, c10::function_ref<bool(const Operand&)> keeps,
                                     Depth depth = Depth::kFull);

  // Whether the stable form takes this tensor, and nothing in it reaches around the tensor.
  bool is_input(const Operand& operand) const;

  RecordPointer call;
  Rewrite rewrite;
  std::set<const Operand*> inputs;      // those that the stable form takes, with their derivatives
  std::vector<const Record*> bypassed;  // the calls between those and the last
  std::vector<Edge> twins;
  Depth depth;
};

// What can be said of a call without looking at its tensors. Cached by the record's hash.
struct Suspicion {
  const Identity* identity = nullptr;  // if it can complete a formula at all
  double scale = 1;
  bool is_shifted = false;
};
Suspicion suspicion_of(const Record& call);

}  // namespace gradops::ops::stabilize
