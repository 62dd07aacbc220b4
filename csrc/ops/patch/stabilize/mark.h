// Watches an intermediate of a formula, without holding it. Its gradient must not be needed if a rewrite goes round it.
#pragma once

#include "ops/autograd/node_pointer.h"
#include "ops/core/op.h"

namespace gradops::ops::stabilize {

// Set while audit() watches a call of this thread. Formulas are then found, even if none is rewritten.
inline thread_local bool is_observed = false;

struct Rewrite;

class Mark : public std::enable_shared_from_this<Mark> {
 public:
  void describe(const Tensor& x);
  // Whether x has the same numbers and history as then, and the same modes are in force.
  bool still_describes(const Tensor& x) const;
  // Not overwritten, and with no hook or retain_grad. That may hold after its death.
  bool is_untouched() const;
  void note_death();

  // Whether the running backward pass hands its gradient to anyone.
  bool is_asked_for() const;
  // From now on, a backward pass that asks raises.
  void note_rewrite(const std::shared_ptr<Rewrite>& rewrite);
  void check_rewrites() const;

  uint64_t number_of_node = 0;
  bool is_exposed = false;  // to writes that would not show

 private:
  bool has_hooks() const;

  torch::autograd::Node* node_ = nullptr;  // while the tensor lives
  uint32_t output_ = 0;
  c10::VariableVersion counter_;
  uint32_t version_ = 0;
  size_t saving_hooks_ = 0;
  bool required_grad_ = false, had_grad_mode_ = false, died_with_hooks_ = false, has_own_hook_ = false;
  std::vector<std::weak_ptr<Rewrite>> rewrites_;
};

// Makes a backward pass raise if it asks for the gradient of one of these, which `result` no longer depends on.
void guard_against_asking(const Tensor& result, std::vector<std::shared_ptr<Mark>> bypassed, const char* formula);

}  // namespace gradops::ops::stabilize
