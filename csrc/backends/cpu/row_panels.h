// Rows that are interleaved in memory, such as the channels of an image, are copied out in panels. In place, each step
// of each pass would fetch another cache line, often into the same cache set.
#pragma once

#include <memory>

#include "backends/cpu/row_lengths.h"
#include "backends/cpu/row_mover.h"

namespace gradops::backends::cpu::GRADOPS_TARGET {

// A panel's layout is [group of kLanes rows][step][lane], so that the loops can read it in place.
template <class T> class RowPanels {
 public:
  static bool suits(const RowPlan& plan) {
    for (int k = 0; k < rows::kPlaces; ++k) {
      if ((plan.row_places >> k & 1) && plan.operands[k].inner_stride != 1) return false;
    }
    return plan.type == kTypeOf<T> && plan.inner >= 2 * kLeastRows && plan.length > kLongestInterleaved &&
           plan.length <= kLongest;
  }

  // Calls run(panel, rows) with a plan of each panel.
  static void for_each(const RowPlan& plan, int64_t begin, int64_t end, void (*run)(const RowPlan&, int64_t)) {
    const int64_t width = std::max<int64_t>(kBytes / sizeof(T) / plan.length / kLeastRows, 1) * kLeastRows;
    const int64_t size = width * plan.length + 3 * kLeastRows;  // padding puts the panels in different cache sets
    const std::unique_ptr<Line[]> memory(new Line[std::popcount<unsigned>(plan.row_places) * size * sizeof(T) / 64]);
    for (int64_t row = begin, count; row < end; row += count) {
      count = std::min({width, end - row, plan.inner - row % plan.inner});
      RowPlan panel = plan;
      panel.outer = width / kLanes, panel.inner = kLanes;
      T* next = reinterpret_cast<T*>(memory.get());
      for (int k = 0; k < rows::kPlaces; ++k) {
        rows::RowOperand& x = panel.operands[k];
        if (!x.data) continue;
        if (plan.row_places >> k & 1) {
          if (k < rows::kFirstOutput) move<true>(plan, k, row, count, next);
          x = {reinterpret_cast<char*>(std::exchange(next, next + size)), x.type, plan.length * kLanes, 1, kLanes};
        } else {
          x.data += plan.offset(k, row) * kernels::size_of(x.type), x.outer_stride = kLanes * x.inner_stride;
        }
      }
      run(panel, count);
      for (int k = rows::kFirstOutput; k < rows::kPlaces; ++k) {
        if (plan.row_places >> k & 1) move<false>(plan, k, row, count, reinterpret_cast<T*>(panel.operands[k].data));
      }
    }
  }

 private:
  static constexpr int kLanes = RowMover<T>::kLanes, kLeastRows = 128 / sizeof(T);  // two cache lines
  static constexpr int64_t kBytes = 1 << 15, kLongest = 8192;  // per operand, so that most panels fit the L2 cache

  struct alignas(64) Line {
    char bytes[64];
  };

  template <bool kLoads> static void move(const RowPlan& plan, int place, int64_t row, int64_t count, T* panel) {
    const int64_t step = plan.operands[place].step, length = plan.length;
    T* line = reinterpret_cast<T*>(plan.operands[place].data) + plan.offset(place, row);
    for (int64_t i = 0; i < length; ++i, line += step, panel += kLanes) {
      const auto copy = [&](int64_t first, int64_t lanes) __attribute__((always_inline)) {
        T *memory = line + first, *buffer = panel + first * length;
        std::memcpy(kLoads ? buffer : memory, kLoads ? memory : buffer, lanes * sizeof(T));
      };
      int64_t first = 0;
      for (; first + kLanes <= count; first += kLanes) {
        __builtin_prefetch(line + first + 4 * step, !kLoads);
        copy(first, kLanes);
      }
      if (first < count) copy(first, count - first);
    }
  }
};

}  // namespace gradops::backends::cpu::GRADOPS_TARGET
