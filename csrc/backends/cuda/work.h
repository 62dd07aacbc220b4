// A plan in the forms that CUDA kernels take. Kernel arguments are copied at each launch, so the common one is
// small.
#pragma once

#include <algorithm>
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

Divisor divisor_of(int64_t size);

// A plan with room for so many inputs and dimensions.
template <int kInputs, int kDims> struct StridedWork {
  explicit StridedWork(const PointwisePlan& plan)
      : count(plan.count),
        dims(plan.dims),
        output_type(plan.output_type),
        scatters(plan.scatters),
        needs_64_bits(plan.count > INT32_MAX) {
    std::copy_n(plan.sizes, dims, sizes);
    if (!needs_64_bits) std::transform(sizes, sizes + dims, divisors, divisor_of);
    for (int k = 0; k < plan.input_count; ++k) {
      inputs[k] = plan.inputs[k];
      std::copy_n(plan.inputs[k].strides, dims, strides[k]);
    }
    std::copy_n(plan.outputs, plan.output_count, outputs);
    if (!plan.program) std::copy_n(plan.parameters, rules::kMostParameters, parameters);
  }

  int64_t count;
  int dims;
  Type output_type;
  bool scatters, needs_64_bits;  // the latter for positions. Offsets always have 64.
  int64_t sizes[kDims] = {}, strides[kInputs][kDims] = {};
  Divisor divisors[kDims] = {};
  pointwise::Source inputs[kInputs] = {};
  char* outputs[pointwise::Program::kMostOutputs] = {};
  double parameters[rules::kMostParameters] = {};
};

using RuleWork = StridedWork<rules::kMostInputs, pointwise::kMostDims>;

struct ProgramWork {
  StridedWork<pointwise::Program::kMostInputs, pointwise::Program::kMostDims> tensors;
  int input_count, output_count;
  pointwise::Program program;
};

static_assert(sizeof(RuleWork) <= 4096 && sizeof(ProgramWork) <= 4096,
              "the limit of a kernel's arguments before Volta");

std::optional<DenseWork> dense_work(const PointwisePlan& plan);

// The threads that share a row of a reduction. It depends on the length alone, so other rows never change a row's bits.
int64_t parts_of_row(int64_t length);
size_t workspace_bytes(const RowPlan& plan);

// The blocks for `count` elements, of which a thread takes `per_thread`.
unsigned blocks_for(int64_t count, int per_thread);

}  // namespace gradops::backends::cuda
