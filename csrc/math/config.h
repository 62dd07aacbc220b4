// Function attributes, and the choice of the target that this translation unit computes on.
#pragma once

#ifdef __CUDACC__
#define GRADOPS_INLINE __host__ __device__ __forceinline__
#define GRADOPS_OUTLINE __host__ __device__ __noinline__
#define GRADOPS_LAMBDA
#else
#if defined(__SANITIZE_ADDRESS__) || defined(GRADOPS_FOR_SIMULATOR)
#define GRADOPS_LAMBDA
#define GRADOPS_INLINE inline  // only tests run these builds, and forced inlining compiles much more slowly
#else
#define GRADOPS_INLINE inline __attribute__((always_inline))
#define GRADOPS_LAMBDA __attribute__((always_inline))  // for a long lambda in an inner loop
#endif
// For rarely taken paths: one copy serves all kernels, and stays out of their loops.
#define GRADOPS_OUTLINE __attribute__((noinline))
#endif

#ifdef __CUDA_ARCH__
#define GRADOPS_UNROLL _Pragma("unroll")
#define GRADOPS_NO_UNROLL _Pragma("unroll 1")
#else
#define GRADOPS_UNROLL
#define GRADOPS_NO_UNROLL
#endif

// Unrolls a short loop on the CPU too. nvcc's host pass does not accept GCC's pragma.
#ifdef __CUDACC__
#define GRADOPS_ALWAYS_UNROLL GRADOPS_UNROLL
#else
#define GRADOPS_ALWAYS_UNROLL _Pragma("GCC unroll 8")
#endif

// Each target has its own namespace, so that the linker never swaps an AVX-512 function for its portable twin.
#if defined(GRADOPS_TARGET_avx512)
#define GRADOPS_TARGET avx512
#define GRADOPS_TARGET_HEADER "registers/avx512.h"
#elif defined(GRADOPS_TARGET_avx2)
#define GRADOPS_TARGET avx2
#define GRADOPS_TARGET_HEADER "registers/avx2.h"
#elif defined(GRADOPS_TARGET_portable) && defined(__aarch64__)
#define GRADOPS_TARGET portable
#define GRADOPS_TARGET_HEADER "registers/neon.h"
#elif defined(GRADOPS_TARGET_portable)
#define GRADOPS_TARGET portable
#define GRADOPS_TARGET_HEADER "registers/portable.h"
#else
#define GRADOPS_TARGET scalar
#define GRADOPS_TARGET_HEADER "registers/scalar.h"
#endif
