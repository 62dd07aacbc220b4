// Copies short rows with any strides into a buffer, one after another.
#pragma once

#include <cstdint>
#include <cstring>

namespace gradops::backends::cpu {

// Strides count elements. `step` leads along a row.
template <class T> struct ShortRows {
  void copy_to(T* to) const {
    if (length == 2) return copy_entries<2>(to);
    if (length == 3) return copy_entries<3>(to);
    if (length < kLanes) return copy_entries<0>(to);
    if (step == 1) return copy_chunks(to, [](const T* row, int64_t i) { return load(row + i); });
    if (step == 0) return copy_chunks(to, [](const T* row, int64_t) { return row[0] - Chunk{}; });  // keeps -0
    row_step == 1 && rows >= kLanes ? copy_transposed(to) : copy_entries<0>(to);
  }

  const T* from;
  int64_t step, row_step, length, rows;

 private:
  static constexpr int64_t kLanes = 16 / sizeof(T);  // every instruction set has registers of 16 bytes
  using Chunk [[gnu::vector_size(16)]] = T;

  static Chunk load(const T* at) {
    Chunk chunk;
    std::memcpy(&chunk, at, sizeof chunk);
    return chunk;
  }
  static void store(T* at, Chunk chunk) { std::memcpy(at, &chunk, sizeof chunk); }

  // Visits 0, kLanes, 2 kLanes and so on. The last chunk ends at `size`, and may overlap the one before.
  template <class Visit> static void for_each_chunk(int64_t size, Visit visit) {
    for (int64_t i = 0; i < size - kLanes; i += kLanes) visit(i);
    visit(size - kLanes);
  }

  // kLength is the length, or 0 for any.
  template <int64_t kLength> void copy_entries(T* to) const {
    const auto [first, along, down, given, count] = *this;
    const int64_t n = kLength ? kLength : given;
    for (int64_t r = 0; r < count; ++r) {
#pragma GCC unroll 4
      for (int64_t i = 0; i < n; ++i) to[r * n + i] = first[r * down + i * along];
    }
  }

  template <class Get> void copy_chunks(T* to, Get get) const {
    const ShortRows s = *this;  // the stores could otherwise change the members
    for (int64_t r = 0; r < s.rows; ++r) {
      for_each_chunk(s.length, [&](int64_t i) { store(to + r * s.length + i, get(s.from + r * s.row_step, i)); });
    }
  }

  void copy_transposed(T* to) const {
    const ShortRows s = *this;
    for_each_chunk(s.rows, [&](int64_t r) {
      for_each_chunk(s.length, [&](int64_t i) {
        const auto column = [&](int64_t k) { return load(s.from + r + (i + k) * s.step); };
        const auto put = [&](int64_t k, Chunk row) { store(to + (r + k) * s.length + i, row); };
        const Chunk a = column(0), b = column(1);
        if constexpr (kLanes == 2) {
          put(0, __builtin_shufflevector(a, b, 0, 2));
          put(1, __builtin_shufflevector(a, b, 1, 3));
        } else {
          const Chunk c = column(2), d = column(3);
          const Chunk ab_low = __builtin_shufflevector(a, b, 0, 4, 1, 5),
                      ab_high = __builtin_shufflevector(a, b, 2, 6, 3, 7);
          const Chunk cd_low = __builtin_shufflevector(c, d, 0, 4, 1, 5),
                      cd_high = __builtin_shufflevector(c, d, 2, 6, 3, 7);
          put(0, __builtin_shufflevector(ab_low, cd_low, 0, 1, 4, 5));
          put(1, __builtin_shufflevector(ab_low, cd_low, 2, 3, 6, 7));
          put(2, __builtin_shufflevector(ab_high, cd_high, 0, 1, 4, 5));
          put(3, __builtin_shufflevector(ab_high, cd_high, 2, 3, 6, 7));
        }
      });
    });
  }
};

}  // namespace gradops::backends::cpu
