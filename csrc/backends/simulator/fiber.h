// A function that runs on a stack of its own, and can be paused.
#pragma once

#include <cstddef>

namespace gradops::backends::simulator {

class Fiber {
 public:
  // `body` must never return, and no exception may leave it.
  explicit Fiber(void (*body)());
  ~Fiber();
  Fiber(const Fiber&) = delete;

  // Runs the body, from where it paused, until it calls pause().
  void resume();
  void pause();

 private:
  static void enter();

  void (*body_)();
  char* memory_;
  bool has_started_ = false;
  void *inside_[5], *outside_[5];  // for __builtin_setjmp
#ifdef __SANITIZE_ADDRESS__
  const void* outer_stack_ = nullptr;
  size_t outer_stack_bytes_ = 0;
#endif
};

}  // namespace gradops::backends::simulator
