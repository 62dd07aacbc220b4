// Moves chunks of rows between global and shared memory, where they are held in the type T that is computed in.
#pragma once

#include "backends/cuda/elements.h"
#include "backends/cuda/rows/work.h"

namespace gradops::backends::cuda::GRADOPS_PLATFORM {

// The `count` elements from `first` on in the buffer that starts at `buffer`. `lanes` threads share them.
struct Stretch {
  unsigned buffer, first, count, lane, lanes;

  template <class T> GRADOPS_INLINE T& at(unsigned i) const { return shared_memory<T>()[buffer + skewed(first + i)]; }

  // Copies neighbours from the i-th on into shared memory, or out of it. At most one spare element lies among them.
  template <bool kFills, class T, int kCount> GRADOPS_INLINE void exchange(unsigned i, T (&values)[kCount]) const {
    T* const start = &at<T>(i);
    const int before_spare = kWarp - (first + i) % kWarp;
    const auto copy = [&](bool is_split) {
      GRADOPS_UNROLL
      for (int k = 0; k < kCount; ++k) {
        T& shared = is_split && k >= before_spare ? start[k + 1] : start[k];
        kFills ? shared = values[k] : values[k] = shared;
      }
    };
    before_spare >= kCount ? copy(false) : copy(true);
  }
};

// Calls use(i, load(i)) for each of a lane's indices under `count`, with four loads in flight.
template <class Load, class Use> GRADOPS_INLINE void in_fours(Stretch stretch, unsigned count, Load load, Use use) {
  GRADOPS_NO_UNROLL
  for (unsigned i = stretch.lane; i < count; i += 4 * stretch.lanes) {
    decltype(load(i)) loaded[4] = {};
    GRADOPS_UNROLL
    for (unsigned k = 0; k < 4; ++k) {
      if (i + k * stretch.lanes < count) loaded[k] = load(i + k * stretch.lanes);
    }
    GRADOPS_UNROLL
    for (unsigned k = 0; k < 4; ++k) {
      if (i + k * stretch.lanes >= count) break;
      use(i + k * stretch.lanes, loaded[k]);
    }
  }
}

// Nothing waits for a store, so these need no such care.
template <class Visit> GRADOPS_INLINE void one_by_one(Stretch stretch, unsigned count, Visit visit) {
  GRADOPS_NO_UNROLL
  for (unsigned i = stretch.lane; i < count; i += stretch.lanes) visit(i);
}

template <bool kLoads, class T, class Element>
GRADOPS_INLINE void move_elements(Element* data, uint64_t step, Stretch stretch) {
  if constexpr (kLoads) {
    in_fours(
        stretch, stretch.count, [=](unsigned i) { return read(data + i * step); },
        [=](unsigned i, Element x) { stretch.at<T>(i) = convert<T>(x); });
  } else {
    one_by_one(stretch, stretch.count, [=](unsigned i) { write(data + i * step, convert<Element>(stretch.at<T>(i))); });
  }
}

// Neighbouring elements at any address, in packets from the first aligned one on.
template <bool kLoads, class T, class Element> GRADOPS_INLINE void move_run(Element* data, Stretch stretch) {
  using Raw = Packet<Element>;
  const unsigned alignment = stretch.lanes < kWarp ? kPacketBytes : kSectorBytes;
  const unsigned unaligned =
      (-static_cast<unsigned>(reinterpret_cast<uintptr_t>(data)) & (alignment - 1)) / sizeof(Element);
  const unsigned head = unaligned < stretch.count ? unaligned : stretch.count,
                 packets = (stretch.count - head) / Raw::kElements;
  Raw* const aligned = reinterpret_cast<Raw*>(data + head);
  T values[Raw::kElements];
  if constexpr (kLoads) {
    in_fours(
        stretch, packets, [=](unsigned p) { return read(aligned + p); },
        [&](unsigned p, const Raw& packet) {
          packet.unpack(values);
          stretch.exchange<true>(head + p * Raw::kElements, values);
        });
  } else {
    one_by_one(stretch, packets, [&](unsigned p) {
      stretch.exchange<false>(head + p * Raw::kElements, values);
      write(aligned + p, Raw::of(values));
    });
  }
  one_by_one(stretch, stretch.count - packets * Raw::kElements, [=](unsigned rest) {
    const unsigned i = rest < head ? rest : rest + packets * Raw::kElements;
    kLoads ? void(stretch.at<T>(i) = convert<T>(read(data + i))) : write(data + i, convert<Element>(stretch.at<T>(i)));
  });
}

// Calls visit with the data of an operand of the plan's type.
template <class T, class Visit> GRADOPS_INLINE auto with_data(const RowPlan& plan, int place, Visit visit) {
  char* data = plan.operands[place].data;
  if constexpr (std::is_same_v<T, float>) {
    if (plan.type == Type::kFloat16) return visit(reinterpret_cast<Float16*>(data));
    if (plan.type == Type::kBFloat16) return visit(reinterpret_cast<BFloat16*>(data));
  }
  return visit(reinterpret_cast<T*>(data));
}

// Moves a chunk of each row of a group. All threads of the block take part.
template <bool kLoads, class T>
GRADOPS_INLINE void move_chunk(const RowWork& work, int place, int buffer, unsigned group, unsigned chunk) {
  const Path path = work.paths[place];
  const unsigned thread = thread_index(), team = 1u << work.team_bits;
  const int64_t first_row = uint64_t{group} * work.rows, step = work.plan.operands[place].step;
  Stretch stretch{work.buffers[buffer], 0, work.length_of(chunk), thread, block_threads()};
  int64_t offset = first_row * work.width;
  if (path == Path::kTogether) {
    stretch.count *= work.rows_of(group);
  } else {
    const unsigned row = path == Path::kAcross ? thread & (work.rows - 1) : thread >> work.team_bits;
    if (row >= work.rows_of(group)) return;
    stretch.first = row * work.pitch;
    stretch.lane = path == Path::kAcross ? thread / work.rows : thread & (team - 1);
    stretch.lanes = team;
    offset = work.plan.offset(place, first_row + row) + int64_t{chunk} * work.width * step;
  }
  with_data<T>(work.plan, place, [&](auto* data) {
    path <= Path::kRuns ? move_run<kLoads, T>(data + offset, stretch)
                        : move_elements<kLoads, T>(data + offset, step, stretch);
  });
}

// One copy for all the folds of a long row.
template <bool kLoads, class T>
GRADOPS_OUTLINE void move_chunk_apart(const RowWork& work, int place, int buffer, unsigned group, unsigned chunk) {
  move_chunk<kLoads, T>(work, place, buffer, group, chunk);
}

}  // namespace gradops::backends::cuda::GRADOPS_PLATFORM
