// All that differs between a GPU and the simulator, which runs the same threads one after another on the host.
#pragma once

#include "backends/cuda/work.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#define GRADOPS_PLATFORM device

namespace gradops::backends::cuda::device {

using Float16 = __half;
using BFloat16 = __nv_bfloat16;

GRADOPS_INLINE void require_alignment(const void*) {}  // the hardware does

// __grid_constant__ lets a thread index the arguments where they lie, without a private copy.
template <class Thread, class Work>
__global__ __launch_bounds__(kBlockThreads) void kernel(const __grid_constant__ Work work) {
  Thread::run(work, blockIdx.x, threadIdx.x);
}

template <class Thread, class Work> void start(const Work& work, unsigned blocks, void* stream) {
  kernel<Thread><<<blocks, kBlockThreads, 0, static_cast<cudaStream_t>(stream)>>>(work);
}

}  // namespace gradops::backends::cuda::device

#else
#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <stdexcept>

#define GRADOPS_PLATFORM simulated

namespace gradops::backends::cuda::simulated {

using Float16 = c10::Half;
using BFloat16 = c10::BFloat16;

inline void require_alignment(const void* packet) {
  if (reinterpret_cast<uintptr_t>(packet) % kPacketBytes != 0) throw std::logic_error("misaligned address");
}

// Backwards, since a GPU promises no order either.
template <class Thread, class Work> void start(const Work& work, unsigned blocks, void*) {
  if (blocks == 0) throw std::logic_error("invalid configuration argument");
  for (unsigned block = blocks; block-- > 0;) {
    for (unsigned thread = kBlockThreads; thread-- > 0;) Thread::run(work, block, thread);
  }
}

}  // namespace gradops::backends::cuda::simulated
#endif
