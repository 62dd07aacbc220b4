// What fuse offers to Python. This header needs none of torch's.
#pragma once

#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace gradops::ops::fuse {

// What became of some deferred calls, for explain().
struct Settlement {
  struct Operand {
    std::vector<int64_t> shape;
    std::string type;
    bool is_differentiated = false;
    std::optional<double> number;  // in place of the rest
  };
  struct Run {
    std::string graph;       // its text
    std::string op, reason;  // in place of that, for a call that ran on its own
    std::vector<Operand> inputs, outputs;
  };

  std::string cause;
  std::vector<Run> runs;
  bool has_fallen_back = false;  // the remaining calls ran one by one
};
using Listener = std::function<void(const Settlement&)>;

// While one lives, this thread defers its elementwise calls, and runs all others as under patch().
class Fusing {
 public:
  // Within another, it joins that if it can.
  explicit Fusing(const Listener* listener);
  ~Fusing();
  // Whether finish() has work to do.
  bool has_pending() const;
  void finish();

 private:
  struct State;
  std::unique_ptr<State> state_;  // null if it has joined
};

// What the op `_rethrow` throws.
inline thread_local std::exception_ptr error_to_rethrow;

// In any thread.
bool is_fusing();
// Computes what this thread has deferred.
void settle(const char* cause);
// Defers nothing within the function.
void without_fusing(const std::function<void()>& function);
// The function may then get placeholders for a loop. See trace.h.
void with_trace(const std::function<void()>& function);
bool is_tracing();
// For tests: treats the CPU's tensors like a GPU's, whose numbers cannot be looked at.
void fuse_blindly(bool is_on);

}  // namespace gradops::ops::fuse
