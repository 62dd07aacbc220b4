// Copies strided rows into a buffer, and back. Compiled once for each instruction set.
#include <algorithm>
#include <cstring>

#include "backends/cpu/halves.h"
#include "backends/cpu/tiles.h"

namespace gradops::backends::cpu::GRADOPS_TARGET {
namespace {

constexpr int64_t kWidest = sizeof(Floats);
static_assert(kWidest <= kSlack);

template <class E, int64_t kBytes> struct Chunk {
  typedef E Vector __attribute__((vector_size(kBytes)));
};

// Copies whole registers, whatever the length: a row's overrun is overwritten by the next row.
// A row takes kChunks registers, or any number if that is 0.
template <class E, int64_t kBytes, int kChunks> void gather_in_chunks(const StridedRows rows, char* to) {
  using Vector = typename Chunk<E, kBytes>::Vector;
  const int64_t bytes = rows.length * sizeof(E),
                covered = kChunks ? kChunks * kBytes : (bytes + kBytes - 1) / kBytes * kBytes;
  if (rows.step == 0) {
#pragma GCC unroll 4
    for (int64_t r = 0; r < rows.count; ++r, to += bytes) {
      const Vector copies = Vector{} + load_vector<E>(rows.first + rows.offsets[r]);
      for (int64_t i = 0; i < covered; i += kBytes) store_vector(copies, to + i);
    }
    return;
  }
  // No stride is negative, so the last row lies furthest.
  const int64_t last_safe = rows.end - rows.first - covered;
  const int64_t safe_rows = rows.offsets[rows.count - 1] <= last_safe
                                ? rows.count
                                : std::find_if(rows.offsets, rows.offsets + rows.count, [&](int64_t at) {
                                    return at > last_safe;
                                  }) - rows.offsets;
#pragma GCC unroll 4
  for (int64_t r = 0; r < safe_rows; ++r, to += bytes) {
    const char* from = rows.first + rows.offsets[r];
    for (int64_t i = 0; i < covered; i += kBytes) store_vector(load_vector<Vector>(from + i), to + i);
  }
  for (int64_t r = safe_rows; r < rows.count; ++r, to += bytes) std::memcpy(to, rows.first + rows.offsets[r], bytes);
}

// Transposes a square of 16 bytes per side, for rows that are adjacent in memory.
template <class E> GRADOPS_INLINE void transpose_square(const char* from, int64_t step, char* to, int64_t row_bytes) {
  using Vector = typename Chunk<E, 16>::Vector;
  constexpr int n = 16 / sizeof(E);
  Vector square[n];
  GRADOPS_ALWAYS_UNROLL
  for (int k = 0; k < n; ++k) square[k] = load_vector<Vector>(from + k * step);
  GRADOPS_ALWAYS_UNROLL
  for (int round = 1; round < n; round *= 2) {  // each moves one bit of the register index into the lane index
    Vector mixed[n];
    [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
      GRADOPS_ALWAYS_UNROLL
      for (int k = 0; k < n / 2; ++k) {
        mixed[2 * k] = __builtin_shufflevector(square[k], square[k + n / 2], (kLane / 2 + kLane % 2 * n)...);
        mixed[2 * k + 1] =
            __builtin_shufflevector(square[k], square[k + n / 2], (n / 2 + kLane / 2 + kLane % 2 * n)...);
      }
    }(std::make_integer_sequence<int, n>{});
    GRADOPS_ALWAYS_UNROLL
    for (int k = 0; k < n; ++k) square[k] = mixed[k];
  }
  GRADOPS_ALWAYS_UNROLL
  for (int k = 0; k < n; ++k) store_vector(square[k], to + k * row_bytes);
}

// Between rows whose elements are apart and the buffer, in either direction.
template <class E, bool kGathers> void copy_strided(const StridedRows rows, char* buffer) {
  constexpr int64_t size = sizeof(E), n = 16 / size;
  const int64_t bytes = rows.length * size;
  for (int64_t r = 0; r < rows.count;) {
    bool are_neighbours = size > 1 && rows.length >= n && r + n <= rows.count;
    const int64_t gap = are_neighbours && rows.offsets[r + 1] < rows.offsets[r] ? -size : size;
    for (int k = 1; k < n && are_neighbours; ++k) are_neighbours = rows.offsets[r + k] == rows.offsets[r] + k * gap;
    const int64_t lowest = gap < 0 && are_neighbours ? r + n - 1 : r, pitch = gap < 0 ? -bytes : bytes;
    char *apart = rows.first + rows.offsets[lowest], *dense = buffer + lowest * bytes;
    if (are_neighbours) {
      int64_t i = 0;
      if constexpr (size >= 4) {  // whole registers first
        using T = std::conditional_t<size == 4, float, double>;
        for (typename Tiles<T>::Raw tile[n]; i + Tiles<T>::kLanes <= rows.length; i += Tiles<T>::kLanes) {
          T* lanes = reinterpret_cast<T*>(apart + i * rows.step);
          if constexpr (kGathers) Tiles<T>::load(lanes, rows.step / size, tile);
          GRADOPS_ALWAYS_UNROLL
          for (int k = 0; k < n; ++k) {
            char* row = dense + k * pitch + i * size;
            kGathers ? store_vector(tile[k], row) : void(tile[k] = load_vector<typename Tiles<T>::Raw>(row));
          }
          if constexpr (!kGathers) Tiles<T>::store(tile, lanes, rows.step / size);
        }
      }
      for (; i < rows.length; i += n) {
        const int64_t at = std::min(i, rows.length - n);  // the last square may overlap the one before
        if constexpr (size > 1) {
          kGathers ? transpose_square<E>(apart + at * rows.step, rows.step, dense + at * size, pitch)
                   : transpose_square<E>(dense + at * size, pitch, apart + at * rows.step, rows.step);
        }
      }
      r += n;
    } else {
#pragma GCC unroll 4
      for (int64_t i = 0; i < rows.length; ++i) {
        kGathers ? std::memcpy(dense + i * size, apart + i * rows.step, size)
                 : std::memcpy(apart + i * rows.step, dense + i * size, size);
      }
      ++r;
    }
  }
}

template <class Visit> void with_word(int64_t size, Visit visit) {
  size == 4 ? visit(uint32_t{}) : size == 8 ? visit(uint64_t{}) : size == 2 ? visit(uint16_t{}) : visit(uint8_t{});
}

void gather(const StridedRows& rows, char* to) {
  with_word(rows.size, [&]<class E>(E) {
    const int64_t bytes = rows.length * rows.size;
    if (rows.step > rows.size) return copy_strided<E, true>(rows, to);
    if (bytes <= 16) return gather_in_chunks<E, 16, 1>(rows, to);
    if (bytes <= kWidest) return gather_in_chunks<E, kWidest, 1>(rows, to);
    bytes <= 2 * kWidest ? gather_in_chunks<E, kWidest, 2>(rows, to) : gather_in_chunks<E, kWidest, 0>(rows, to);
  });
}

void scatter(const char* from, const StridedRows& given) {
  with_word(given.size, [&, rows = given]<class E>(E) {
    const int64_t bytes = rows.length * sizeof(E);
    if (rows.step != sizeof(E) || bytes < kWidest) return copy_strided<E, false>(rows, const_cast<char*>(from));
    for (int64_t r = 0; r < rows.count; ++r, from += bytes) {
      char* to = rows.first + rows.offsets[r];
      for (int64_t i = 0; i < bytes - kWidest; i += kWidest) store_vector(load_vector<Words>(from + i), to + i);
      store_vector(load_vector<Words>(from + bytes - kWidest), to + bytes - kWidest);
    }
  });
}

}  // namespace

constinit const RowCopies kRowCopies{gather, scatter};

}  // namespace gradops::backends::cpu::GRADOPS_TARGET
