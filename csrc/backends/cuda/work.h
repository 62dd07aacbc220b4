// A plan in the two forms that CUDA kernels take. Kernel arguments are copied at each launch, so the common one is
// small.
#pragma once

#include <optional>

#include "backends/backend.h"

namespace gradops::backends::cuda {

constexpr int kBlockThreads = 256;
constexpr int kPacketBytes = 16;     // the widest load and store of a thread
constexpr int kStridedElements = 4;  // a thread's independent loads, which hide each other's latency

// Every tensor has the output's type, and is either one element or dense and aligned to a packet.
struct DenseWork {
  int64_t count;
  const char* inputs[rules::kMostInputs];  // null for a number
  double numbers[rules::kMostInputs];
  bool constant[rules::kMostInputs], has_constant;
  char* outputs[rules::kMostOutputs];
  double parameters[rules::kMostParameters];
};

// Divides a number under 2^31 by multiplying (Granlund and Montgomery 1994): a GPU has no integer divider.
struct Divisor {
  uint32_t multiplier, shift;
  GRADOPS_INLINE uint32_t divide(uint32_t n) const {
    return (static_cast<uint32_t>(uint64_t{n} * multiplier >> 32) + n) >> shift;
  }
};

struct StridedWork {
  PointwisePlan plan;
  bool needs_64_bits;  // for positions. Offsets always have 64.
  Divisor divisors[pointwise::kMostDims];
};

static_assert(sizeof(StridedWork) <= 4096, "the limit of a kernel's arguments before CUDA 12.1");

std::optional<DenseWork> dense_work(const PointwisePlan& plan);
StridedWork strided_work(const PointwisePlan& plan);

// The threads that share a row of a reduction. It depends on the length alone, so other rows never change a row's bits.
int64_t parts_of_row(int64_t length);
size_t workspace_bytes(const RowPlan& plan);

// The blocks for `count` elements, of which a thread takes `per_thread`.
unsigned blocks_for(int64_t count, int per_thread);

}  // namespace gradops::backends::cuda
