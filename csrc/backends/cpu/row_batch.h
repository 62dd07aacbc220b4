// A batch of rows, staged in buffers so that each register's successive loads ("steps") are contiguous. One call stages
// many registers, since the address setup costs as much as copying a few short rows.
#pragma once

#include "backends/cpu/row_lengths.h"
#include "backends/cpu/row_mover.h"

namespace gradops::backends::cpu::GRADOPS_TARGET {

template <class T> class RowBatch {
 public:
  static constexpr int kLanes = RowMover<T>::kLanes, kMostTogether = std::max(math::kRegistersPerNumber, 2);

  // Where an operand is staged. An operand with one number a row has one step.
  struct Place {
    T* first;
    int64_t pitch;            // from one register's rows to the next
    int64_t stride = kLanes;  // from one step to the next
    GRADOPS_INLINE T* at(int r, int step) const { return first + r * pitch + step * stride; }
  };

  // Holds `steps` steps of each row at a time, at most kLongestShort. `together` is the registers per Number.
  RowBatch(const RowPlan& plan, bool along, int steps, int together)
      : plan(plan),
        along_(along),
        together_(together),
        rows_of_register_(along ? 1 : kLanes),
        pitch_(steps * kLanes),
        most_registers_(std::clamp(kSteps / std::max(steps, 1), together, kMostRegisters) / together * together) {}

  // Starts a batch at `row`, of at most `left` rows, and loads the per-row numbers. Returns how many rows it took.
  GRADOPS_OUTLINE int64_t start(int64_t row, int64_t left) {
    const int rows = static_cast<int>(std::min<int64_t>(left, most_registers_ * rows_of_register_)),
              of_number = together_ * rows_of_register_;
    row_ = row, left_ = left;
    registers = (rows + of_number - 1) / of_number * together_;
    is_even_ = mover(0).is_even_for(registers * rows_of_register_);
    for (int k = rows::kFirstNumber; k < rows::kFirstOutput; ++k) {
      if (plan.operands[k].data) load_numbers(k);
    }
    return rows;
  }

  GRADOPS_OUTLINE void load(int64_t first, int count) {
    first_step = first, steps = count;
    for (int k = 0; k < rows::kMostRows; ++k) {
      if (!has_rows(k)) {
        places[k] = places[0];
      } else if (!finds_in_place(k)) {
        places[k] = {buffers_[k], pitch_};
        move<true>(k);
      }
    }
    for (int k = rows::kFirstOutput; k < rows::kPlaces; ++k) {  // algorithms also write unused outputs
      const bool is_number = plan.operands[k].data && !has_rows(k);
      if (!has_rows(k) || !finds_in_place(k)) places[k] = {buffer_of_output(k), is_number ? kLanes : pitch_};
    }
  }

  GRADOPS_OUTLINE void store() {
    for (int k = rows::kFirstOutput; k < rows::kPlaces; ++k) {
      if (!has_rows(k) && plan.operands[k].data) store_numbers(k);
      if (has_rows(k) && places[k].first == buffer_of_output(k)) move<false>(k);
    }
  }

  // The prefetch address for register r of the next batch, if the rows are contiguous. Otherwise a harmless dummy.
  GRADOPS_INLINE const T* upcoming(int place, int r) const {
    const rows::RowOperand& x = plan.operands[place];
    if (!has_rows(place) || x.inner_stride != plan.length || plan.type != kTypeOf<T>) return buffers_[0];
    return reinterpret_cast<const T*>(x.data) + (row_ + (registers + r) * rows_of_register_) * plan.length;
  }

  const RowPlan& plan;
  int registers;  // a multiple of the registers per Number
  int64_t first_step;
  int steps;
  Place places[rows::kPlaces];

 private:
  static constexpr int kSteps = 4096 / (kLanes * sizeof(T)), kMostRegisters = 32;  // all operands stay in the L1 cache
  static_assert(kSteps <= 2 * kLongestShort, "a scan that comes in parts must have the batch to itself");

  bool has_rows(int place) const { return plan.row_places >> place & 1; }
  T* buffer_of_output(int place) { return buffers_[rows::kMostRows + place - rows::kFirstOutput]; }
  bool has_rows_for(int r) const { return left_ > r * rows_of_register_; }

  // A register for which no rows are left repeats the first.
  GRADOPS_INLINE RowMover<T> mover(int r) const {
    const int skipped = has_rows_for(r) ? r * rows_of_register_ : 0;
    return {plan, along_, row_ + skipped, left_ - skipped};
  }

  // Whether the operand can be used without staging. With one row per lane, the rows must be interleaved.
  GRADOPS_INLINE bool finds_in_place(int place) {
    const rows::RowOperand& operand = plan.operands[place];
    if (!along_ && is_even_ && operand.inner_stride == 1 && plan.type == kTypeOf<T> &&
        plan.length <= kLongestInterleaved) {
      places[place] = {reinterpret_cast<T*>(operand.data) + plan.offset(place, row_), kLanes, operand.step};
      return true;
    }
    if (along_ ? !is_even_ : plan.inner != kLanes || left_ < registers * kLanes) return false;
    places[place] = {mover(0).in_place(place, first_step, steps), along_ ? operand.inner_stride : operand.outer_stride};
    return places[place].first;
  }

  template <bool kLoads> GRADOPS_INLINE void move(int place) const {
    const Place to = places[place];
    if (!along_ && mover(0).template try_tiles<kLoads>(place, first_step, steps, to.first, registers, pitch_)) return;
    for (int r = 0; r < registers; ++r) {
      if (kLoads) mover(r).load(place, first_step, steps, to.at(r, 0));
      if (!kLoads && has_rows_for(r)) mover(r).store(place, first_step, steps, to.at(r, 0));
    }
  }

  GRADOPS_INLINE void load_numbers(int place) {
    const bool is_shared = is_even_ && plan.operands[place].inner_stride == 0;
    const Place to = places[place] = {numbers_[place - rows::kFirstNumber], is_shared ? 0 : kLanes};
    if (is_even_) return mover(0).load_numbers(place, to.first, is_shared ? 1 : registers);
    for (int r = 0; r < registers; ++r) mover(r).load_numbers(place, to.at(r, 0));
  }

  GRADOPS_INLINE void store_numbers(int place) const {
    const rows::RowOperand& operand = plan.operands[place];
    const Place from = places[place];
    if (is_even_ && operand.type == kTypeOf<T> && operand.inner_stride == 1) {
      T* const to = reinterpret_cast<T*>(operand.data) + plan.offset(place, row_);
      if (!along_) std::copy_n(from.first, registers * kLanes, to);
      for (int r = 0; along_ && r < registers; ++r) to[r] = *from.at(r, 0);
      return;
    }
    for (int r = 0; r < registers && has_rows_for(r); ++r) mover(r).store(place, 0, 1, from.at(r, 0));
  }

  const bool along_;
  const int together_, rows_of_register_, pitch_, most_registers_;
  int64_t row_, left_;
  bool is_even_;  // all registers have rows, and those are evenly spaced
  // The 10 extra steps put the buffers in different cache sets.
  alignas(64) T buffers_[rows::kMostRows + rows::kMostResults][(kMostTogether * kLongestShort + 10) * kLanes];
  alignas(64) T numbers_[rows::kMostNumbers][kMostRegisters * kLanes];
};

}  // namespace gradops::backends::cpu::GRADOPS_TARGET
