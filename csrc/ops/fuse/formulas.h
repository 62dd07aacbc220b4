// Finds the unstable formulas on a tape, by the patch's identities, and decides what to do about each.
#pragma once

#include "ops/fuse/tape.h"
#include "ops/patch/stabilize/term.h"

namespace gradops::ops::fuse {

using stabilize::Term;

// For one value. The held nodes of its terms stand for nodes of the tape.
struct Treatment {
  std::optional<Term> stable;  // takes the place of the formula as written
  // Not 0 where the call as written is going wrong. All calls then run one by one, and the patch rescues them.
  std::optional<Term> symptom;
  // If it must not be fused, so that the patch sees it.
  const char* reason_to_keep = nullptr;
};

class Formulas {
 public:
  Formulas(const Tape& tape, bool stabilizes);

  const Treatment& operator[](int value) const { return treatments_[value]; }
  // -1 for a node within a call.
  int value_of(int node) const { return values_[node]; }
  static int node_of(const Term& held) { return held->operand->position; }
  // Those that a term takes.
  static void find_nodes(const Term& term, std::vector<int>& nodes);

 private:
  Term held(stabilize::TermNode term, int node) const;
  Term leaf(int node) const;
  Term term_of(int node, bool is_double);
  void treat(int value);
  void guard_exact_slope(int value);
  bool can_replace(int node, const Term& stable) const;
  bool passes_wanted(int node, const std::vector<int>& leaves, bool stops_at_leaves, bool& has_leaf) const;
  void keep_formula(int value, const char* reason, bool is_last);

  const Tape& tape_;
  std::vector<int> values_;
  std::vector<stabilize::Operand> operands_;  // of each node
  std::vector<std::optional<Term>> terms_;
  std::vector<int> sizes_;  // of the terms, as trees. 0 where the term is a leaf
  std::vector<Treatment> treatments_;
};

}  // namespace gradops::ops::fuse
