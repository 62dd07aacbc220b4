// What PTX that is translated to C runs on: its registers, and the operations in which a GPU differs from C.
#pragma once

#include <math.h>
#include <stdint.h>

typedef uint8_t u8, b8;
typedef uint16_t u16, b16;
typedef uint32_t u32, b32;
typedef uint64_t u64, b64;
typedef int8_t s8;
typedef int16_t s16;
typedef int32_t s32;
typedef int64_t s64;
typedef _Bool pred;

// An instruction takes the lowest bits of a register as its own type.
_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the lowest bits must come first");
typedef union {
  uint64_t u64, b64;
  uint32_t u32, b32;
  uint16_t u16, b16;
  uint8_t u8, b8;
  int64_t s64;
  int32_t s32;
  int16_t s16;
  int8_t s8;
  double f64;
  float f32;
  _Bool pred;
} Register;
typedef Register __attribute__((may_alias, aligned(1))) Memory;

// Arithmetic in float32 gives only this NaN, where x86 gives one with its sign set. A formula may read those bits.
static inline float with_gpu_nan(float x) { return x == x ? x : (Register){0x7fffffff}.f32; }

// They drop a NaN, and take -0 to be under 0.
static inline double float_min(double a, double b) { return b != b || a < b || (a == b && signbit(a)) ? a : b; }
static inline double float_max(double a, double b) { return -float_min(-a, -b); }

static inline s32 saturate_s32(double x) {
  return x != x ? 0 : x < INT32_MIN ? INT32_MIN : x > INT32_MAX ? INT32_MAX : x;
}

// The half kernels' estimates. A GPU's are within 2 ulp of a float, or 2^-22, and PTX does not say on which side. So
// they are given the values that the CPU's code takes in their place, which are within that bound. That leaves a
// tolerance of 0 for halves too, but for the flush of subnormals: it shows if a formula leaves their range.
static inline float flush(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }
static inline float estimate_rcp(float x) { return flush(1 / flush(x)); }
static inline float estimate_ex2(float x) { return flush(exp2f(flush(x))); }
