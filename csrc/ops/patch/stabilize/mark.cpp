#include "ops/patch/stabilize/mark.h"

#include <ATen/SavedTensorHooks.h>
#include <torch/csrc/autograd/graph_task.h>

#include <mutex>

namespace gradops::ops::stabilize {

// One rewritten formula. A hook on its result's autograd node owns it.
struct Rewrite {
  std::vector<std::shared_ptr<Mark>> bypassed;
  const char* formula;

  [[noreturn]] void raise() const {
    TORCH_CHECK(false, "gradops.patch(stabilize=True) computed ", formula,
                " from its inputs, so the gradient of an intermediate of that formula is not known. Call retain_grad() "
                "on the intermediate before the formula's last op, which leaves the formula as written");
  }
};

namespace {

// A tensor may die in one thread while a backward pass runs in another.
std::recursive_mutex& mutex_of_marks() {
  static auto* mutex = new std::recursive_mutex;
  return *mutex;
}

size_t count_saving_hooks() { return at::SavedTensorDefaultHooks::get_tls_state().stack.size(); }

struct OwnHook : torch::autograd::FunctionPreHook {};

bool is_foreign(const std::unique_ptr<torch::autograd::FunctionPreHook>& hook) {
  return !dynamic_cast<OwnHook*>(hook.get());
}
bool has_tensor_hooks(torch::autograd::Node& node) { return std::ranges::any_of(node.tensor_pre_hooks(), is_foreign); }

template <class Check> struct Checking final : OwnHook {
  explicit Checking(Check check) : check(std::move(check)) {}
  torch::autograd::variable_list operator()(const torch::autograd::variable_list& grads) override {
    const std::lock_guard lock(mutex_of_marks());
    check();
    return grads;
  }
  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs&) const override { check(); }
  Check check;
};

template <class Check> std::unique_ptr<torch::autograd::FunctionPreHook> hook_for(Check check) {
  return std::make_unique<Checking<Check>>(std::move(check));
}

// Whether the backward pass targets only some tensors, as autograd.grad does. It then skips parts of the graph.
bool is_limited_pass() {
  const auto* plan = torch::autograd::get_current_graph_task_exec_info();
  return plan && !plan->empty();
}

}  // namespace

void Mark::describe(const Tensor& x) {
  node_ = x.grad_fn().get(), output_ = x.output_nr();
  number_of_node = node_ ? node_->sequence_nr() : ~uint64_t{0};
  counter_ = x.unsafeGetTensorImpl()->version_counter(), version_ = counter_.current_version();
  required_grad_ = x.requires_grad(), had_grad_mode_ = at::GradMode::is_enabled();
  saving_hooks_ = count_saving_hooks();
}

// Forms do not enter a checkpoint (which adds saved-tensor hooks): it may recompute from copies, which have none.
bool Mark::still_describes(const Tensor& x) const {
  return x._version() == version_ && x.requires_grad() == required_grad_ && x.grad_fn().get() == node_ &&
         at::GradMode::is_enabled() == had_grad_mode_ && count_saving_hooks() <= saving_hooks_;
}

bool Mark::has_hooks() const {
  return node_ ? has_tensor_hooks(*node_) || node_->retains_grad_hooks().contains(output_) : died_with_hooks_;
}

bool Mark::is_untouched() const {
  const std::lock_guard lock(mutex_of_marks());
  const bool has_hooks_on_node = node_ && !is_observed &&  // audit() adds hooks of its own
                                 (!node_->post_hooks().empty() || std::ranges::any_of(node_->pre_hooks(), is_foreign));
  return counter_.current_version() == version_ && !is_exposed && !has_hooks() && !has_hooks_on_node;
}

void Mark::note_death() {
  if (!node_) return;
  const std::lock_guard lock(mutex_of_marks());
  died_with_hooks_ = has_tensor_hooks(*node_);
  node_ = nullptr;
}

bool Mark::is_asked_for() const {
  if (has_hooks()) return true;
  if (!node_ || !is_limited_pass()) return false;
  const auto& plan = *torch::autograd::get_current_graph_task_exec_info();
  const auto found = plan.find(node_);
  return found != plan.end() && found->second.captures_ &&
         std::ranges::any_of(*found->second.captures_,
                             [&](const auto& capture) { return capture.input_idx_ == static_cast<int>(output_); });
}

// Hooks the intermediate's node too: a backward pass may reach it by another path, and never run the result's node.
void Mark::note_rewrite(const std::shared_ptr<Rewrite>& rewrite) {
  if (!node_) return;
  std::erase_if(rewrites_, std::mem_fn(&std::weak_ptr<Rewrite>::expired));
  rewrites_.push_back(rewrite);
  if (!std::exchange(has_own_hook_, true))
    node_->add_tensor_pre_hook(hook_for([mark = shared_from_this()] { mark->check_rewrites(); }));
}

void Mark::check_rewrites() const {
  if (!is_limited_pass() || !is_asked_for()) return;
  for (const auto& weak : rewrites_) {
    if (const auto rewrite = weak.lock()) rewrite->raise();
  }
}

void guard_against_asking(const Tensor& result, std::vector<std::shared_ptr<Mark>> bypassed, const char* formula) {
  if (!result.grad_fn()) return;
  const auto rewrite = std::make_shared<Rewrite>(Rewrite{std::move(bypassed), formula});
  const std::lock_guard lock(mutex_of_marks());
  for (const auto& mark : rewrite->bypassed) mark->note_rewrite(rewrite);
  result.grad_fn()->add_pre_hook(hook_for([rewrite] {
    if (std::ranges::any_of(rewrite->bypassed, &Mark::is_asked_for)) rewrite->raise();
  }));
}

}  // namespace gradops::ops::stabilize
