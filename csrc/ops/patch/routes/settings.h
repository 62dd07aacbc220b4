// The settings of the patch in force in this thread. Python knows them, and each thread caches its answer.
#pragma once

#include <c10/core/SafePyObject.h>

#include <atomic>
#include <utility>

#include "ops/patch/routes/python.h"

namespace gradops::ops::patch {

// It holds no Python object. The base lets it travel to the autograd engine's threads, among torch's thread-local ones.
struct Settings : c10::SafePyObject {
  explicit Settings(const std::string& words);

  std::string words;
  std::vector<bool> routes;  // for each of routed_ops()
  bool is_exact = false, is_named = false, is_stable = false;
};

// While one lives, no call is offered in this thread.
class Unrouted {
 public:
  explicit Unrouted(bool holds = true) : before_(std::exchange(is_in_force, is_in_force || holds)) {}
  Unrouted(const Unrouted&) = delete;
  ~Unrouted() { is_in_force = before_; }

  static inline thread_local bool is_in_force = false;

 private:
  bool before_;
};

inline Interpreter interpreter;

// The lowest bit is set while a block or an installation exists. The others count each PatchedByDefault.
inline std::atomic<uint64_t> activity = 0;
inline bool is_idle() { return activity.load(std::memory_order_relaxed) == 0; }

// While one lives, this thread has the settings of a plain patch(), unless it has others.
class PatchedByDefault {
 public:
  PatchedByDefault() {
    if (depth++ == 0) activity += 2;
  }
  PatchedByDefault(const PatchedByDefault&) = delete;
  ~PatchedByDefault() {
    if (--depth == 0) activity -= 2;
  }

  static inline thread_local int depth = 0;
};

const Settings& settings_in_force();
// For the patch whose settings this thread has just asked for.
void count_call(size_t op, Fate fate);

}  // namespace gradops::ops::patch
