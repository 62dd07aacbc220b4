// Moves short rows between memory, where each is contiguous, and registers, where each has a lane of its own.
#pragma once

#include <utility>

#include "math/number.h"

namespace gradops::backends::cpu::GRADOPS_TARGET {

// A tile is 16 bytes of each lane's row. Loads and stores put each such chunk in its 128-bit slot, so that the
// transpose needs only the cheap shuffles within 128 bits.
template <class T> class Tiles {
 public:
  using Raw = typename math::Register<T>::Raw;
  static constexpr int kChunk = 16 / sizeof(T), kLanes = sizeof(Raw) / sizeof(T);

  // Lane i of tile[k] is from[i * stride + k].
  GRADOPS_INLINE static void load(const T* from, int64_t stride, Raw* tile) {
#pragma GCC unroll 4
    for (int k = 0; k < kChunk; ++k) tile[k] = join<kLanes>(from + k * stride, kChunk * stride);
    transpose(tile);
  }

  // Stores the lanes in ascending order, so that the next row overwrites the overrun of one shorter than kChunk.
  GRADOPS_INLINE static void store(Raw* tile, T* to, int64_t stride) {
    transpose(tile);
    store_chunks(tile, to, stride, std::make_integer_sequence<int, kLanes>{});
  }

 private:
  template <int kCount> using Indices = std::make_integer_sequence<int, kCount>;

  template <int kFirst, class Vector, int... kIndex>
  GRADOPS_INLINE static auto slice(Vector a, Vector b, std::integer_sequence<int, kIndex...>) {
    return __builtin_shufflevector(a, b, (kFirst + kIndex)...);
  }

  template <int kWidth> GRADOPS_INLINE static auto join(const T* from, int64_t stride) {
    if constexpr (kWidth == kChunk) {
      return math::VectorRegister<T, 16>::load(from);
    } else {
      const auto low = join<kWidth / 2>(from, stride),
                 high = join<kWidth / 2>(from + kWidth / 2 / kChunk * stride, stride);
      return slice<0>(low, high, Indices<kWidth>{});
    }
  }

  template <int... kLane>
  GRADOPS_INLINE static void store_chunks(const Raw* tile, T* to, int64_t stride,
                                          std::integer_sequence<int, kLane...>) {
    (math::VectorRegister<T, 16>::store(
         to + kLane * stride,
         slice<kLane / kChunk * kChunk>(tile[kLane % kChunk], tile[kLane % kChunk], Indices<kChunk>{})),
     ...);
  }

  template <int kOffset, int... kLane>
  GRADOPS_INLINE static Raw interleave(Raw a, Raw b, std::integer_sequence<int, kLane...>) {
    return __builtin_shufflevector(a, b,
                                   (kLane / kChunk * kChunk + kOffset + kLane % kChunk / 2 + kLane % 2 * kLanes)...);
  }

  // Each round of interleaving moves one bit of the register index into the lane index.
  GRADOPS_INLINE static void transpose(Raw* tile) {
#pragma GCC unroll 2
    for (int round = 1; round < kChunk; round *= 2) {
      Raw mixed[kChunk];
#pragma GCC unroll 2
      for (int k = 0; k < kChunk / 2; ++k) {
        mixed[2 * k] = interleave<0>(tile[k], tile[k + kChunk / 2], Indices<kLanes>{});
        mixed[2 * k + 1] = interleave<kChunk / 2>(tile[k], tile[k + kChunk / 2], Indices<kLanes>{});
      }
#pragma GCC unroll 4
      for (int k = 0; k < kChunk; ++k) tile[k] = mixed[k];
    }
  }
};

}  // namespace gradops::backends::cpu::GRADOPS_TARGET
