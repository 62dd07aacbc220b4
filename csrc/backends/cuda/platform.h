// All that differs between a GPU and the simulator. A team is an aligned group of 1, 2, 4, 8, 16 or 32 threads.
#pragma once

#include "backends/cuda/grid.h"
#include "math/config.h"

// The simulator's build defines all this in its own way first.
#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#define GRADOPS_PLATFORM device

// The formulas are compiled for the host too, and so is all that they call. There these do nothing.
#ifdef __CUDA_ARCH__
#define GRADOPS_ON_GPU(Result, ...) __VA_ARGS__
#else
#define GRADOPS_ON_GPU(Result, ...) Result()
#endif

namespace gradops::backends::cuda::device {

using Float16 = __half;
using BFloat16 = __nv_bfloat16;

GRADOPS_INLINE unsigned thread_index() { return GRADOPS_ON_GPU(unsigned, threadIdx.x); }
GRADOPS_INLINE unsigned block_index() { return GRADOPS_ON_GPU(unsigned, blockIdx.x); }
GRADOPS_INLINE unsigned block_threads() { return GRADOPS_ON_GPU(unsigned, blockDim.x); }

extern __shared__ __align__(kPacketBytes) char shared_bytes[];
template <class T> GRADOPS_INLINE T* shared_memory() {
  return reinterpret_cast<T*>(GRADOPS_ON_GPU(intptr_t, shared_bytes));
}

// All threads of the warp or the block must make the same call. Masks for parts of a warp would make its teams take
// turns.
GRADOPS_INLINE void sync_warp() { GRADOPS_ON_GPU(void, __syncwarp()); }
GRADOPS_INLINE void sync_block() { GRADOPS_ON_GPU(void, __syncthreads()); }
GRADOPS_INLINE unsigned lanes_where([[maybe_unused]] bool x) { return GRADOPS_ON_GPU(unsigned, __ballot_sync(~0u, x)); }
GRADOPS_INLINE bool any_in_warp([[maybe_unused]] bool x) { return GRADOPS_ON_GPU(bool, __any_sync(~0u, x)); }
GRADOPS_INLINE bool any_in_block([[maybe_unused]] bool x) { return GRADOPS_ON_GPU(bool, __syncthreads_or(x)); }
// The x of that member of this thread's team, or of the lane whose number differs from this one's in those bits.
template <class T>
GRADOPS_INLINE T shuffle([[maybe_unused]] T x, [[maybe_unused]] int member, [[maybe_unused]] int team) {
  return GRADOPS_ON_GPU(T, __shfl_sync(~0u, x, member, team));
}
template <class T> GRADOPS_INLINE T shuffle_xor([[maybe_unused]] T x, [[maybe_unused]] int bits) {
  return GRADOPS_ON_GPU(T, __shfl_xor_sync(~0u, x, bits));
}

// All traffic with global memory goes through these two, so that the simulator can count it.
template <class T> GRADOPS_INLINE T read(const T* from) {
  GRADOPS_ON_GPU(void, __builtin_assume(__isGlobal(from)));
  return *from;
}
template <class T> GRADOPS_INLINE void write(T* to, T x) {
  GRADOPS_ON_GPU(void, __builtin_assume(__isGlobal(to)));
  *to = x;
}

// A condition that only the simulator checks.
GRADOPS_INLINE void require(bool, const char*) {}

// The halves in the low and the high bits of a word. A pair is narrowed by one instruction.
template <class Half> GRADOPS_INLINE float widen(uint32_t word, bool high) {
  if constexpr (std::is_same_v<Half, Float16>) {
    return __half2float(__ushort_as_half(high ? word >> 16 : word));
  } else {
    return GRADOPS_ON_GPU(float, __uint_as_float(high ? word & 0xffff0000 : word << 16));
  }
}
template <class Half> GRADOPS_INLINE uint32_t narrow(float low, float high) {
  const auto bits_of = [](auto pair) { return *reinterpret_cast<const uint32_t*>(&pair); };
  return std::is_same_v<Half, Float16> ? bits_of(__floats2half2_rn(low, high))
                                       : bits_of(__floats2bfloat162_rn(low, high));
}

// A kernel that names how many of its largest blocks must fit a multiprocessor gets so few registers that they do.
template <class Thread> constexpr int kLeastBlocks = 0;
template <class Thread>
  requires(Thread::kLeastBlocks > 0)
constexpr int kLeastBlocks<Thread> = Thread::kLeastBlocks;

// __grid_constant__ lets a thread index the arguments where they lie, without a private copy.
template <class Thread, class Work>
__global__ __launch_bounds__(Thread::kMostThreads,
                             kLeastBlocks<Thread>) void kernel(const __grid_constant__ Work work) {
  Thread::run(work);
}

// The check after a plan's launches finds an error. No block ever waits for another, which could hang behind the
// kernel of a collective.
template <class Thread, class Work> void start(const Work& work, const Grid& grid, const Stream& stream) {
  const cudaLaunchConfig_t configuration{.gridDim = static_cast<unsigned>(grid.blocks),
                                         .blockDim = grid.threads,
                                         .dynamicSmemBytes = static_cast<size_t>(grid.shared_bytes),
                                         .stream = static_cast<cudaStream_t>(stream.handle)};
  cudaLaunchKernelEx(&configuration, kernel<Thread, Work>, work);
}

}  // namespace gradops::backends::cuda::device
#endif
