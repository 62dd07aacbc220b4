// What the formulas tell Python. This header needs none of torch's.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace gradops::ops::stabilize {

struct Completion;

// Called for each rewrite.
inline void (*note_rewrite)(const char* formula, const char* cure) = nullptr;

// A formula that was completed while audit() was watching.
struct Observed {
  std::string formula, cure;
  bool was_rewritten;
  std::vector<uint64_t> nodes;  // the numbers of its intermediates' autograd nodes
  std::shared_ptr<const Completion> completion;
  bool may_spoil_gradient;  // or else it is healthy here, or only its value is wrong

  // Selects this formula for this thread's next call of _formula_inputs or _replay_formula.
  // Not valid for a formula that was rewritten.
  void select() const;
};

void begin_observing();
// The last formula since then, or null.
std::shared_ptr<Observed> end_observing();

// Makes this thread's records let go of their operands.
void release_records();

}  // namespace gradops::ops::stabilize
