// setcontext enters a new stack. Later switches use GCC's own jumps, which make no system call.
#include "backends/simulator/fiber.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <new>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#define GRADOPS_TELL_SANITIZER(call) call
#else
#define GRADOPS_TELL_SANITIZER(call)
#endif

namespace gradops::backends::simulator {
namespace {

// Only the pages that are touched take memory. The guard is a page on any machine.
constexpr size_t kStackBytes = 256 << 10, kGuardBytes = 64 << 10;

thread_local Fiber* starting;

// __builtin_longjmp must not be in the same function as its __builtin_setjmp.
__attribute__((noinline, no_sanitize("address", "undefined"))) void jump(void** to) { __builtin_longjmp(to, 1); }

__attribute__((noinline, no_sanitize("address", "undefined"))) void switch_to(void** from, void** to,
                                                                              const ucontext_t* fresh) {
  if (__builtin_setjmp(from) != 0) return;
  if (fresh) setcontext(fresh);
  jump(to);
}

}  // namespace

Fiber::Fiber(void (*body)()) : body_(body) {
  void* memory = mmap(nullptr, kGuardBytes + kStackBytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
  memory_ = static_cast<char*>(memory);
  mprotect(memory_, kGuardBytes, PROT_NONE);
}

Fiber::~Fiber() {
  GRADOPS_TELL_SANITIZER(__asan_unpoison_memory_region(memory_ + kGuardBytes, kStackBytes));
  munmap(memory_, kGuardBytes + kStackBytes);
}

void Fiber::enter() {
  Fiber* const fiber = starting;
  GRADOPS_TELL_SANITIZER(__sanitizer_finish_switch_fiber(nullptr, &fiber->outer_stack_, &fiber->outer_stack_bytes_));
  fiber->body_();
}

void Fiber::resume() {
  ucontext_t fresh;
  const bool starts = !has_started_;
  if (starts) {
    getcontext(&fresh);
    fresh.uc_stack = {memory_ + kGuardBytes, 0, kStackBytes};
    fresh.uc_link = nullptr;
    makecontext(&fresh, enter, 0);
    starting = this;
    has_started_ = true;
  }
  [[maybe_unused]] void* frames = nullptr;
  GRADOPS_TELL_SANITIZER(__sanitizer_start_switch_fiber(&frames, memory_ + kGuardBytes, kStackBytes));
  switch_to(outside_, inside_, starts ? &fresh : nullptr);
  GRADOPS_TELL_SANITIZER(__sanitizer_finish_switch_fiber(frames, nullptr, nullptr));
}

void Fiber::pause() {
  [[maybe_unused]] void* frames = nullptr;
  GRADOPS_TELL_SANITIZER(__sanitizer_start_switch_fiber(&frames, outer_stack_, outer_stack_bytes_));
  switch_to(inside_, outside_, nullptr);
  GRADOPS_TELL_SANITIZER(__sanitizer_finish_switch_fiber(frames, &outer_stack_, &outer_stack_bytes_));
}

}  // namespace gradops::backends::simulator
