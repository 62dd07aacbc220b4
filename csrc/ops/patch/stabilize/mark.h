// Watches an intermediate of a formula, without owning it. A rewrite may bypass it only if nobody needs its gradient.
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
  // Whether x has the same version and grad_fn as in describe(), with the same grad mode and no new saving hooks.
  bool still_describes(const Tensor& x) const;
  // Whether the tensor was not overwritten, and has no hook or retain_grad. Also valid after the tensor is freed.
  bool is_untouched() const;
  void note_death();

  // Whether the running backward pass exposes the tensor's gradient: to a hook, retain_grad or autograd.grad.
  bool is_asked_for() const;
  // Makes any later backward pass that asks for the tensor's gradient raise.
  void note_rewrite(const std::shared_ptr<Rewrite>& rewrite);
  void check_rewrites() const;

  uint64_t number_of_node = 0;
  bool is_exposed = false;  // `.data` was taken, so a write may not bump the version counter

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

// Makes a backward pass raise if it asks for the gradient of an intermediate that `result` has bypassed.
void guard_against_asking(const Tensor& result, std::vector<std::shared_ptr<Mark>> bypassed, const char* formula);

}  // namespace gradops::ops::stabilize
