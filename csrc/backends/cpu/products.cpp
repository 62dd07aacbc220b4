// Compiled once for each instruction set. A tile of c stays in registers, and takes one entry of a and one row of a
// panel of b at a time (Goto and van de Geijn, "Anatomy of high-performance matrix multiplication", 2008).
#include "backends/cpu/products.h"

#include <algorithm>

#include "backends/cpu/tiles.h"

namespace gradops::backends::cpu::GRADOPS_TARGET {
namespace {

template <class T> using Vector = math::Number<T, 1>;
template <class T> constexpr int kLanes = Vector<T>::lanes;
// A tile of six rows then takes three quarters of the registers.
constexpr int kMostVectors = sizeof(Vector<float>) == 64 ? 4 : 2;
constexpr int64_t kPanelBytes = 16384;  // half of the smallest L1 cache
constexpr int64_t kMostDepth = 256;     // a longer sum in one register would lose digits

// Some rows of some columns of b. Its last vector overlaps the one before, or has spare lanes if it is the only one.
template <class T> struct Panel {
  const T* rows;
  int64_t step, last;  // between two rows, and to the last vector of one
  int64_t depth, width;
};

// Adds the tile to `before`, which may be c itself.
template <class T, int kRows, int kVectors>
GRADOPS_INLINE void multiply_tile(const typename Product<T>::Matrix& a, const Panel<T>& b,
                                  const typename Product<T>::Matrix& before, T* c, int64_t c_step) {
  using V = Vector<T>;
  const auto place = [](int v, int64_t last) { return v + 1 < kVectors ? v * kLanes<T> : last; };
  V sums[kRows][kVectors];
#pragma GCC unroll 32
  for (int i = 0; i < kRows * kVectors; ++i) sums[i / kVectors][i % kVectors] = 0;
  // Along rows the prefetches sweep over the fourth tile from here. Across them they run 32 columns ahead.
  const bool is_along = a.column_step == 1;
  const int64_t ahead = is_along ? 4 * kRows * a.row_step : 32 * a.column_step, sweep = is_along ? kRows - 1 : 0;
  const T *column = a.data, *row = b.rows;
  for (int64_t p = 0; p < b.depth; ++p, column += a.column_step, row += b.step) {
    V factors[kVectors];
    __builtin_prefetch(column + ahead + p * sweep);
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) factors[v] = V::load(row + place(v, b.last));
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
      V entry;
      entry.r[0] = V::R::splat(column[i * a.row_step]);
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) sums[i][v] = fma(entry, factors[v], sums[i][v]);
    }
  }
  if (kVectors == 1 && b.width < kLanes<T>) {
    T lanes[kRows][kLanes<T>];
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) sums[i][0].store(lanes[i]);
    for (int64_t j = 0; j < b.width; ++j) {
#pragma GCC unroll 8
      for (int i = 0; i < kRows; ++i) c[i * c_step + j] = before.data ? lanes[i][j] + *before.at(i, j) : lanes[i][j];
    }
    return;
  }
#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      if (before.data) sums[i][v] = sums[i][v] + V::load(before.at(i, 0) + place(v, b.width - kLanes<T>));
    }
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) sums[i][v].store(c + i * c_step + place(v, b.width - kLanes<T>));
  }
}

// By value, so that the stores cannot alias the arguments.
template <class T, int kVectors, int kRows = kVectors * 2 <= kMostVectors ? 8 : 6>
GRADOPS_OUTLINE void multiply_panel(typename Product<T>::Matrix a, Panel<T> b, typename Product<T>::Matrix before, T* c,
                                    int64_t c_step, int64_t rows) {
  int64_t i = 0;
  for (; i + kRows <= rows; i += kRows)
    multiply_tile<T, kRows, kVectors>(a.from(i, 0), b, before.from(i, 0), c + i * c_step, c_step);
  if constexpr (kRows > 1) {
    if (i < rows)
      multiply_panel<T, kVectors, (kRows > 4 ? 4 : kRows / 2)>(a.from(i, 0), b, before.from(i, 0), c + i * c_step,
                                                               c_step, rows - i);
  }
}

template <class T> Panel<T> panel_of(const typename Product<T>::Matrix& b, int64_t depth, int64_t width, T* room) {
  const int64_t last = std::max<int64_t>(width - kLanes<T>, 0);
  if (b.column_step == 1 && width >= kLanes<T>) return {b.data, b.row_step, last, depth, width};
  const int64_t step = (width + kLanes<T> - 1) / kLanes<T> * kLanes<T>;
  int64_t done = 0;
  constexpr int kChunk = Tiles<T>::kChunk;
  for (int64_t j = 0; b.row_step == 1 && width >= kLanes<T> && j < width; j += kLanes<T>) {
    for (done = 0; done + kChunk <= depth; done += kChunk) {
      typename Tiles<T>::Raw tile[kChunk];
      Tiles<T>::load(b.at(done, std::min(j, last)), b.column_step, tile);
#pragma GCC unroll 4
      for (int p = 0; p < kChunk; ++p) Vector<T>::R::store(room + (done + p) * step + std::min(j, last), tile[p]);
    }
  }
  for (int64_t p = 0; width < kLanes<T> && p < depth; ++p) Vector<T>(0).store(room + p * step);
  for (int64_t j = 0; done < depth && j < width; ++j) {
#pragma GCC unroll 4
    for (int64_t p = done; p < depth; ++p) room[p * step + j] = *b.at(p, j);
  }
  return {room, step, last, depth, width};
}

template <class T> void multiply(const Product<T>& x) {
  alignas(64) T room[kPanelBytes / sizeof(T)];
  for (int64_t j = 0, width; j < x.n; j += width) {
    const int64_t vectors_left = (x.n - j + kLanes<T> - 1) / kLanes<T>;
    const int64_t vectors = vectors_left == kMostVectors + 1 && kMostVectors > 2
                                ? kMostVectors - 1  // so that the last panel is not one vector wide
                                : std::min<int64_t>(vectors_left, kMostVectors);
    width = std::min(x.n - j, vectors * kLanes<T>);
    const int64_t most_depth = std::min<int64_t>(kMostDepth, kPanelBytes / sizeof(Vector<T>) / vectors);
    for (int64_t p = 0; p < x.k; p += most_depth) {
      const Panel<T> b = panel_of(x.b.from(p, j), std::min(most_depth, x.k - p), width, room);
      const auto before = p == 0 ? x.addend.from(0, j) : typename Product<T>::Matrix{x.c + j, x.c_step, 1};
      const auto run = vectors == 1   ? multiply_panel<T, 1>
                       : vectors == 2 ? multiply_panel<T, 2>
                       : vectors == 3 ? multiply_panel<T, std::min(3, kMostVectors)>
                                      : multiply_panel<T, kMostVectors>;
      run(x.a.from(0, p), b, before, x.c + j, x.c_step, x.m);
    }
  }
}

}  // namespace

const Products kProducts{multiply<float>, multiply<double>};

}  // namespace gradops::backends::cpu::GRADOPS_TARGET
