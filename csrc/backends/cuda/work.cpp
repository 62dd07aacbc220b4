#include "backends/cuda/work.h"

#include <algorithm>
#include <bit>

namespace gradops::backends::cuda {
namespace {

bool is_aligned(const char* data) { return reinterpret_cast<uintptr_t>(data) % kPacketBytes == 0; }

}  // namespace

std::optional<DenseWork> dense_work(const PointwisePlan& plan) {
  DenseWork work{plan.count};
  for (int k = 0; k < plan.input_count; ++k) {
    const Input& input = plan.inputs[k];
    if (input.data && input.type != plan.output_type) return std::nullopt;
    if (!input.constant && !(input.dense && is_aligned(input.data))) return std::nullopt;
    work.inputs[k] = input.data;
    work.numbers[k] = input.real;
    work.constant[k] = input.constant;
    work.has_constant |= input.constant;
  }
  if (!std::all_of(plan.outputs, plan.outputs + plan.output_count, is_aligned)) return std::nullopt;
  std::copy_n(plan.outputs, plan.output_count, work.outputs);
  std::copy_n(plan.parameters, rules::kMostParameters, work.parameters);
  return work;
}

Divisor divisor_of(int64_t size) {
  const auto divisor = static_cast<uint64_t>(size);
  const auto shift = static_cast<uint32_t>(std::bit_width(divisor - 1));
  return {static_cast<uint32_t>((((uint64_t{1} << shift) - divisor) << 32) / divisor + 1), shift};
}

// With 64 elements a thread, the workspace is under a tenth of a long input. 2^18 threads fill any GPU.
int64_t parts_of_row(int64_t length) { return std::clamp<int64_t>((length + 63) / 64, 1, 1 << 18); }

size_t workspace_bytes(const RowPlan& plan) {
  const int64_t parts = parts_of_row(plan.length), size = plan.type == Type::kFloat64 ? 8 : 4;
  return parts == 1 ? 0 : size * rows::kMostValues * plan.rows() * (parts + rows::kMostFolds);
}

// A grid has up to 2^31 - 1 blocks, which cover 8 TiB of output or more in a dense launch and 2 TiB in a strided one.
unsigned blocks_for(int64_t count, int per_thread) {
  const int64_t per_block = int64_t{kBlockThreads} * per_thread;
  return static_cast<unsigned>((count + per_block - 1) / per_block);
}

}  // namespace gradops::backends::cuda
