// Copies rows of any strides and float type to and from a contiguous buffer of T, in steps of one register.
#pragma once

#include <algorithm>
#include <cstring>

#include "backends/cpu/kernels.h"
#include "backends/cpu/tiles.h"
#include "kernels/rows/plan.h"

namespace gradops::backends::cpu::GRADOPS_TARGET {

// With `along`, a step is kLanes consecutive elements of one row. Otherwise it is one element each of kLanes rows.
template <class T> class RowMover {
 public:
  static constexpr int kLanes = Tiles<T>::kLanes, kChunk = Tiles<T>::kChunk;
  static constexpr int kMostSteps = 256;  // of one call: at most 16 KiB, so that two inputs stay in the L1 cache

  // `left` rows from `row` on belong to this thread.
  RowMover(const RowPlan& plan, bool along, int64_t row, int64_t left)
      : plan_(plan), along_(along), row_(row), left_(left) {
    const int64_t in_run = plan.outer == 1 ? left : plan.inner - row % plan.inner;
    evenly_spaced_ = in_run < left ? in_run : left;
  }

  // The address of these steps in the operand, if it already has a buffer's layout and type. Otherwise null.
  T* in_place(int place, int64_t first, int count) const {
    const rows::RowOperand& operand = plan_.operands[place];
    // The last step may overrun into the next row if this thread owns that row, since it will be rewritten later.
    const bool may_run_over = evenly_spaced_ > 1 && operand.inner_stride == plan_.length && plan_.length >= kLanes;
    const bool fits = along_ ? operand.step == 1 && (may_run_over || (first + count) * kLanes <= plan_.length)
                             : operand.step == kLanes && operand.inner_stride == 1 && evenly_spaced_ >= kLanes;
    return fits && is_plain() ? reinterpret_cast<T*>(operand.data) + plan_.offset(place, row_) + first * kLanes
                              : nullptr;
  }

  GRADOPS_OUTLINE void load(int place, int64_t first, int count, T* buffer) const {
    if (is_plain()) return move<true>(place, first, count, buffer);
    if constexpr (std::is_same_v<T, float>) {
      uint16_t halves[kMostSteps * kLanes];
      move<true>(place, first, count, halves);
      conversions().widen(halves, buffer, count * kLanes);
    }
  }

  bool is_even_for(int rows) const { return evenly_spaced_ >= rows; }

  // Loads an input with one number per row, of the plan's type or an integer type. registers > 1 needs is_even_for.
  GRADOPS_INLINE void load_numbers(int place, T* lanes, int registers = 1) const {
    const Type type = plan_.operands[place].type;
    if (type == kTypeOf<T>) return read_numbers<T>(place, lanes, registers);
    if (type != plan_.type) return load_integers(place, lanes, registers);
    for (int r = 0, rows = along_ ? 1 : kLanes; r < registers; ++r)
      RowMover(plan_, along_, row_ + r * rows, left_ - r * rows).load(place, 0, 1, lanes + r * kLanes);
  }

  // Replaces each lane's index with that element of its first row.
  GRADOPS_OUTLINE void load_elements(T* lanes) const {
    const rows::RowOperand& x = plan_.operands[rows::kFirstRow];
    uint16_t halves[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) {
      const int64_t at = plan_.offset(rows::kFirstRow, row_ + (!along_ && lane < left_ ? lane : 0)) +
                         static_cast<int64_t>(lanes[lane]) * x.step;
      is_plain() ? void(lanes[lane] = reinterpret_cast<const T*>(x.data)[at])
                 : void(halves[lane] = reinterpret_cast<const uint16_t*>(x.data)[at]);
    }
    if constexpr (std::is_same_v<T, float>) {
      if (!is_plain()) conversions().widen(halves, lanes, kLanes);
    }
  }

  // Transposes contiguous rows for several registers, whose buffers are `pitch` apart. False if the layout is unfit.
  template <bool kLoads>
  GRADOPS_INLINE bool try_tiles(int place, int64_t first, int count, T* buffer, int registers, int pitch) const {
    const rows::RowOperand& operand = plan_.operands[place];
    const int64_t stride = operand.inner_stride;
    // A row shorter than a tile overruns into the next rows. That is safe if this thread goes on to those rows.
    const bool may_run_over = is_even_for(registers * kLanes + kChunk) && count == plan_.length && stride == count;
    if (!is_plain() || operand.step != 1 || !is_even_for(registers * kLanes) || (count < kChunk && !may_run_over))
      return false;
    T* const start = reinterpret_cast<T*>(operand.data) + plan_.offset(place, row_) + first;
    const int tiles = count / kChunk > registers ? count / kChunk : 0;
    for (int r = 0; r < registers && tiles > 0; ++r)
      move_tiles<kLoads>(start + r * kLanes * stride, stride, kChunk, buffer + r * pitch, kChunk * kLanes, tiles);
    for (int i = tiles * kChunk; i < count; i += kChunk) {
      const int at = std::max(std::min(i, count - kChunk), 0);  // the last tile overlaps the one before
      move_tiles<kLoads>(start + at, stride, kLanes * stride, buffer + at * kLanes, pitch, registers);
    }
    return true;
  }

  GRADOPS_OUTLINE void store(int place, int64_t first, int count, T* buffer) const {
    if (const rows::RowOperand& operand = plan_.operands[place]; operand.type != plan_.type) {
      for (int lane = 0; lane < (along_ ? 1 : kLanes) && lane < left_; ++lane)
        reinterpret_cast<double*>(operand.data)[plan_.offset(place, row_ + lane)] = buffer[lane];
      return;
    }
    if (is_plain()) return move<false>(place, first, count, buffer);
    if constexpr (std::is_same_v<T, float>) {
      uint16_t halves[kMostSteps * kLanes];
      conversions().narrow(buffer, halves, count * kLanes);
      move<false>(place, first, count, halves);
    }
  }

 private:
  GRADOPS_OUTLINE void load_integers(int place, T* lanes, int registers) const {
    with_element<uint16_t, uint16_t>(plan_.operands[place].type,
                                     [&]<class Element>(Element*) { read_numbers<Element>(place, lanes, registers); });
  }

  template <class Element> GRADOPS_INLINE void read_numbers(int place, T* lanes, int registers) const {
    const auto* data = reinterpret_cast<const Element*>(plan_.operands[place].data);
    const int64_t first = plan_.offset(place, row_), step = plan_.operands[place].inner_stride;
    if (along_) {
      for (int r = 0; r < registers; ++r)
        math::Number<T, 1>(static_cast<T>(data[first + r * step])).store(lanes + r * kLanes);
    } else if (is_even_for(kLanes)) {
#pragma GCC unroll 4
      for (int lane = 0; lane < registers * kLanes; ++lane) lanes[lane] = static_cast<T>(data[first + lane * step]);
    } else {
      for (int lane = 0; lane < kLanes; ++lane)
        lanes[lane] = static_cast<T>(data[plan_.offset(place, row_ + (lane < left_ ? lane : 0))]);
    }
  }

  bool is_plain() const { return plan_.type == kTypeOf<T>; }
  const HalfConversions& conversions() const { return plan_.type == Type::kFloat16 ? kFloat16 : kBFloat16; }

  template <bool kLoads, class E> GRADOPS_INLINE static void copy(E* memory, E* buffer, int64_t count) {
    std::memcpy(kLoads ? buffer : memory, kLoads ? memory : buffer, count * sizeof(E));
  }

  // Unused lanes repeat a real element, which keeps the formulas off their slow paths.
  template <bool kLoads, class E> GRADOPS_INLINE void move(int place, int64_t first, int count, E* buffer) const {
    const rows::RowOperand& operand = plan_.operands[place];
    const int64_t step = operand.step;
    E* const data = reinterpret_cast<E*>(operand.data);
    if (along_) {
      E* const start = data + plan_.offset(place, row_) + first * kLanes * step;
      const int64_t left = step == 0 ? 1 : plan_.length - first * kLanes,
                    real = left < count * kLanes ? left : count * kLanes;
      if (step == 1) copy<kLoads>(start, buffer, real);
      for (int64_t i = 0; step != 1 && i < real; ++i) copy<kLoads>(start + i * step, buffer + i, 1);
      if constexpr (kLoads) {
        const E spare = buffer[0];
        const int64_t whole = (real + kLanes - 1) / kLanes;
        std::fill(buffer + real, buffer + whole * kLanes, spare);
        for (int64_t i = whole; i < count; ++i) {
          for (int lane = 0; lane < kLanes; ++lane) buffer[i * kLanes + lane] = spare;
        }
      }
      return;
    }
    if (evenly_spaced_ >= kLanes) {
      E* const start = data + plan_.offset(place, row_) + first * step;
      if (operand.inner_stride == 1) {
        for (int i = 0; i < count; ++i) {
          __builtin_prefetch(start + i * step + 2 * kLanes);  // the hardware follows only a few streams
          copy<kLoads>(start + i * step, buffer + i * kLanes, kLanes);
        }
        return;
      }
      if constexpr (std::is_same_v<E, T>) {
        if (try_tiles<kLoads>(place, first, count, buffer, 1, 0)) return;
      }
    }
    for (int lane = 0; lane < kLanes && (kLoads || lane < left_); ++lane) {
      E* const start = data + plan_.offset(place, row_ + (lane < left_ ? lane : 0)) + first * step;
      for (int i = 0; i < count; ++i) copy<kLoads>(start + i * step, buffer + i * kLanes + lane, 1);
    }
  }

  // Transposes `count` tiles, each between kLanes rows that are `stride` apart and kChunk steps of the buffer.
  template <bool kLoads>
  GRADOPS_OUTLINE static void move_tiles(T* start, int64_t stride, int64_t advance, T* buffer, int64_t buffer_advance,
                                         int count) {
    using R = math::Register<T>;
    for (; count > 0; --count, start += advance, buffer += buffer_advance) {
      typename R::Raw tile[kChunk];
      if constexpr (kLoads) Tiles<T>::load(start, stride, tile);
#pragma GCC unroll 4
      for (int k = 0; k < kChunk; ++k)
        kLoads ? R::store(buffer + k * kLanes, tile[k]) : void(tile[k] = R::load(buffer + k * kLanes));
      if constexpr (!kLoads) Tiles<T>::store(tile, start, stride);
    }
  }

  const RowPlan& plan_;
  const bool along_;
  const int64_t row_, left_;
  int64_t evenly_spaced_;  // the rows from row_ on that are one inner stride apart
};

}  // namespace gradops::backends::cpu::GRADOPS_TARGET
