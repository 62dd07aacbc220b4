// One lane of one row: its place in the launch, and the part of an Io that folds and scans share.
#pragma once

#include "backends/cuda/rows/chain.h"
#include "kernels/rows/algorithm.h"

namespace gradops::backends::cuda::GRADOPS_PLATFORM {

// A lane past the last row has no elements, but takes part in barriers and shuffles. kInRegisters specialises the
// kernel for work where RowWork::fits_registers() holds.
template <class Stored, class Number, bool kInRegisters = false> class Lane {
 public:
  using V = Number;
  using T = typename V::Element;

  GRADOPS_INLINE explicit Lane(const RowWork& work)
      : work_(work),
        seat_(is_across() ? thread_index() & ((1 << work.row_bits) - 1) : thread_index() >> work.team_bits),
        member_(is_across() ? thread_index() >> work.row_bits : thread_index() & ((1 << work.team_bits) - 1)),
        part_(is_cut() ? block_index() / work.groups : 0),
        row_((int64_t{block_index() - part_ * work.groups} << work.row_bits) + seat_),
        outer_(work.plan.outer == 1 ? 0 : row_ / work.plan.inner),
        is_real_(row_ < work.rows) {}

  GRADOPS_INLINE double option(int k) const { return work_.plan.options[k]; }
  GRADOPS_INLINE int64_t length() const { return work_.plan.length; }
  GRADOPS_INLINE Type type() const { return work_.plan.type; }

  GRADOPS_INLINE V number(int k) const {
    if (!is_real_) return 0;
    const rows::RowOperand& operand = work_.plan.operands[rows::kFirstNumber + k];
    const T x = operand.type == kTypeOf<T>
                    ? read(row_of<T>(rows::kFirstNumber + k))
                    : read_any<T>(operand.data + offset_in(operand) * size_of(operand.type), operand.type);
    return V::load(&x);
  }

  GRADOPS_INLINE V element(V index) const {
    if (!is_real_) return 0;
    const rows::RowOperand& row = work_.plan.operands[rows::kFirstRow];
    const int64_t at = offset_in(row) + static_cast<int64_t>(index.uniform()) * row.step;
    const T x = read_any<T>(row.data + at * size_of(row.type), row.type);
    return V::load(&x);
  }

  GRADOPS_INLINE void store(V y, int k) const {
    const int place = rows::kFirstOutput + k;
    if (member_ != 0 || part_ != 0 || !is_real_ || !work_.plan.operands[place].data) return;
    if (work_.plan.operands[place].type != type()) return write(row_of<double>(place), double{y.uniform()});
    with_stored<Stored>(type(),
                        [&]<class Element>(Element*) { write(row_of<Element>(place), convert<Element>(y.uniform())); });
  }

 protected:
  static constexpr int kElements = Packet<Stored>::kElements;

  // The compiler drops the rows that an algorithm does not read.
  struct Inputs {
    Packets<Stored> of[rows::kMostRows];
  };
  struct Entries {
    rows::Entry<V> at[kElements];
  };

  GRADOPS_INLINE bool is_across() const { return !kInRegisters && work_.is_across; }
  GRADOPS_INLINE bool is_cut() const { return !kInRegisters && work_.parts > 1; }
  GRADOPS_INLINE int64_t own_length() const { return is_real_ ? length() : 0; }
  GRADOPS_INLINE int64_t lane() const { return int64_t{part_} << work_.team_bits | member_; }

  GRADOPS_INLINE Inputs load(const Chain& chain) const {
    Inputs inputs = {};
    GRADOPS_UNROLL
    for (int k = 0; k < rows::kMostRows; ++k) {
      const int place = rows::kFirstRow + k;
      if (k > 0 && !work_.plan.operands[place].data) break;
      inputs.of[k] =
          load_chain<Stored>(row_of<Stored>(place), work_.plan.operands[place].step, in_packets(place), chain);
    }
    return inputs;
  }

  GRADOPS_INLINE Entries entries_of(const Inputs& inputs, const Chain& chain, int p) const {
    T x[rows::kMostRows][kElements];
    with_stored<Stored>(type(), [&]<class Element>(Element*) {
      GRADOPS_UNROLL
      for (int k = 0; k < rows::kMostRows; ++k) same_bits<Packet<Element>>(inputs.of[k].at[p]).unpack(x[k]);
    });
    const T first = static_cast<T>(static_cast<uint32_t>(chain.first) + chain.offset(p)),
            gap = static_cast<T>(1 << work_.gap_bits);
    Entries entries;
    GRADOPS_UNROLL
    for (int e = 0; e < kElements; ++e) {
      entries.at[e] = {V::load(x[0] + e), V::load(x[1] + e), V::load(x[2] + e), fma(V::load(&gap), e, V::load(&first)),
                       0};
    }
    return entries;
  }

  template <class F> GRADOPS_INLINE static auto apply(F f, const rows::Entry<V>& at) {
    const V all[] = {at.first, at.second, at.third, at.index, at.kept};
    return rows::apply_to_elements<V>(f, [&](int k) { return all[k]; });
  }

  // Writes the Values of a packet's elements to the output rows.
  template <class Result>
  GRADOPS_INLINE void store(const Result (&results)[kElements], const Chain& chain, int p) const {
    GRADOPS_UNROLL
    for (int k = 0; k < Result::kCount; ++k) {
      const int place = rows::kFirstOutput + k;
      if (k > 0 && !work_.plan.operands[place].data) break;
      T y[kElements];
      GRADOPS_UNROLL
      for (int e = 0; e < kElements; ++e) results[e].at[k].store(y + e);
      Packet<Stored> packet;
      with_stored<Stored>(type(),
                          [&]<class Element>(Element*) { packet = same_bits<Packet<Stored>>(Packet<Element>::of(y)); });
      store_packet(row_of<Stored>(place), work_.plan.operands[place].step, in_packets(place), chain, p, packet);
    }
  }

  const RowWork& work_;
  const unsigned seat_, member_, part_;  // the row within the block, the lane within the team, and the team
  const int64_t row_, outer_;
  const bool is_real_;

 private:
  template <class To, class From> GRADOPS_INLINE static To same_bits(const From& from) {
    return {{from.words[0], from.words[1], from.words[2], from.words[3]}};
  }
  GRADOPS_INLINE bool in_packets(int place) const { return work_.in_packets >> place & 1; }
  GRADOPS_INLINE int64_t offset_in(const rows::RowOperand& operand) const {
    if (work_.plan.outer == 1) return row_ * operand.inner_stride;
    return outer_ * operand.outer_stride + (row_ - outer_ * work_.plan.inner) * operand.inner_stride;
  }
  template <class Element> GRADOPS_INLINE Element* row_of(int place) const {
    return reinterpret_cast<Element*>(work_.plan.operands[place].data) + offset_in(work_.plan.operands[place]);
  }
};

}  // namespace gradops::backends::cuda::GRADOPS_PLATFORM
