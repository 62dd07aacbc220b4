// Reads the function of a loop as a graph. It runs once, on *placeholders*: tensors with a shape and a type, but no
// entries. An elementwise call on one becomes nodes of a tape, and a call on other tensors alone runs as usual.
#pragma once

#include <c10/core/AutogradState.h>
#include <torch/csrc/jit/frontend/tracer.h>

#include "ops/fuse/translations.h"

namespace gradops::ops::fuse {

class Trace {
 public:
  Trace();
  ~Trace();

  // Takes the place of every op.
  void intercept(const c10::OperatorHandle& op, Stack& stack);

  // Forgets all placeholders so far. `title` begins each error.
  void begin(const char* title);
  // For the next input of the graph, on the device of `like`.
  Tensor add_input(const Tensor& like, c10::SymIntArrayRef sizes, at::ScalarType type);

  struct Result {
    pointwise::GraphOp::Pointer graph;
    Stack captured;  // its inputs after those that were added: tensors, and then numbers
  };
  // Each output has the type of its tensor, unless `types` begins with another.
  Result finish(c10::ArrayRef<Tensor> outputs, c10::ArrayRef<at::ScalarType> types);

  // While one lives, ops run as they would around the loop.
  class Outside {
   public:
    explicit Outside(const Trace& trace);
    ~Outside() { current = inner_, inner_->let_script_record(false); }

   private:
    Trace* const inner_;
    const c10::impl::ForceDispatchKeyGuard keys_;
  };

  // The same entries, in another placeholder.
  Tensor alias(const Tensor& x, bool stops_gradient);

  static inline thread_local Trace* current = nullptr;

 private:
  void let_script_record(bool is_on) const;  // for torch.jit.trace
  void run_outside(const c10::OperatorHandle& op, Stack& stack) const;
  Tensor record(const Translation& translation, Arguments given, bool gives_floats = false);
  int value_of(const Tensor& x);
  int add_value(Value value, at::ScalarType type);
  Tensor placeholder(int value, c10::SymIntArrayRef sizes, c10::Device device, bool requires_grad);
  [[noreturn]] void refuse(const c10::OperatorHandle& op, const char* reason) const;

  Trace* const outer_;
  const c10::impl::LocalDispatchKeySet outer_keys_;
  const c10::impl::ForceDispatchKeyGuard keys_;
  const c10::AutogradState autograd_;
  const std::shared_ptr<torch::jit::tracer::TracingState> script_ = torch::jit::tracer::getTracingState();
  const char* title_ = "gradops";
  const c10::OperatorHandle* outermost_ = nullptr;  // the composite op that the function itself has called
  uint64_t serial_ = 0;
  size_t added_ = 0;
  Tape tape_;
  std::vector<Tensor> differentiable_;  // the placeholders that can get a hook
};

// The shape that two broadcast to. An error begins with `title`.
c10::SymDimVector broadcast(const char* title, c10::SymIntArrayRef a, c10::SymIntArrayRef b);

// The ops with which Python begins and ends a trace. False for any other.
bool run_marker(Trace& trace, const c10::OperatorHandle& op, Stack& stack);

}  // namespace gradops::ops::fuse
