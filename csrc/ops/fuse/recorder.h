// Defers the elementwise calls of one call of a fused function, and runs them when a result is needed.
#pragma once

#include <ATen/SavedTensorHooks.h>
#include <c10/core/AutogradState.h>

#include <mutex>

#include "ops/fuse/python.h"
#include "ops/fuse/translations.h"

namespace gradops::ops::fuse {

// It lies above autocast and torch.func, and torch has no kernel for it.
constexpr c10::DispatchKey kKey = c10::DispatchKey::TESTING_ONLY_GenericWrapper;

// A dense tensor on the CPU or a GPU, which no subclass or transform wraps.
bool is_ordinary(const Tensor& x);

// The thread's state in which the function was called. A deferred call runs in it, so none is deferred in another.
struct Surroundings {
  Surroundings();
  bool are_present() const;

  c10::impl::LocalDispatchKeySet keys;
  c10::AutogradState autograd;
  size_t saving_hooks;
  std::optional<at::impl::SavedTensorDefaultHooksTLS> hooks;  // if there are any
  int backward_pass;
};

class Recorder : public std::enable_shared_from_this<Recorder> {
 public:
  explicit Recorder(const Listener* listener) : listener(listener) {}

  // Undefined if the call has to run now. `op` is `graph` or else the other.
  Tensor defer(const Translation& translation, const c10::OperatorHandle& op, pointwise::GraphOp::Pointer graph,
               Arguments arguments);
  // Computes each result that the program can still reach. `cause` is for explain().
  void settle(std::string_view cause);

  bool is_empty() const { return tape.values.empty(); }
  // The op that is about to get x may go on with its formula.
  void note_passed_on(const Tensor& x);
  // Before an op writes to x.
  void prepare_write(const Tensor& x, std::string_view cause);

  static inline thread_local Recorder* current = nullptr;
  static inline bool is_always_blind = false;

  const Surroundings surroundings;
  const Listener* listener;
  Tape tape;

 private:
  bool can_defer(Arguments arguments, c10::Device& device);
  int value_of(const Tensor& x);
  int node_of(int value, bool is_differentiated);
  Tensor add_result(Value value, c10::IntArrayRef sizes, c10::IntArrayRef strides);

  std::recursive_mutex mutex_;         // the function may hand a pending tensor to another thread
  std::optional<c10::Stream> stream_;  // of the calls on a GPU
  bool is_settling_ = false, must_not_fuse_ = false;
};

}  // namespace gradops::ops::fuse
