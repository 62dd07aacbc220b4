// A chain is the elements of a row that a lane takes at a time. This file moves them between memory and registers.
#pragma once

#include "backends/cuda/elements.h"
#include "backends/cuda/rows/work.h"

namespace gradops::backends::cuda::GRADOPS_PLATFORM {

// One kernel serves both half types. It holds raw bits, and reads the actual type from the plan at run time.
using AnyHalf = uint16_t;

struct Chain {
  const RowWork& work;
  int64_t first;  // the index in the row
  int left;       // the elements left in the row from there, possibly capped beyond the chain's end

  GRADOPS_INLINE static Chain from(const RowWork& work, int64_t first, int64_t length) {
    return {work, first, static_cast<int>(length - first < 1 << 30 ? length - first : 1 << 30)};
  }
  GRADOPS_INLINE unsigned offset(int packet, int element = 0) const { return work.offsets[packet][element]; }
  GRADOPS_INLINE bool has(int packet, int element = 0) const { return work.offsets[packet][element] < left; }
  // Whether the packet is full and its elements are kWarp apart, as in a long unaligned row. The offsets within the
  // packet are then compile-time constants.
  GRADOPS_INLINE bool has_known_gaps(int64_t step, int packet, int last) const {
    return step == 1 && work.gap_bits == kWarpBits && has(packet, last);
  }
};

template <class Stored> struct Packets {
  Packet<Stored> at[kChainPackets];
};

template <class Stored> GRADOPS_INLINE Packet<Stored> packet_of(const Stored (&elements)[Packet<Stored>::kElements]) {
  Packet<Stored> packet;
  if constexpr (std::is_same_v<Stored, AnyHalf>) {
    GRADOPS_UNROLL
    for (int k = 0; k < 4; ++k) packet.words[k] = elements[2 * k] | uint32_t{elements[2 * k + 1]} << 16;
  } else {
    memcpy(packet.words, elements, sizeof elements);
  }
  return packet;
}

// Element by element, with all loads in flight at once.
template <class Stored> GRADOPS_INLINE Packets<Stored> gather(const Stored* first, int64_t step, const Chain& chain) {
  constexpr int count = Packet<Stored>::kElements;
  Stored elements[kChainPackets][count] = {};
  if (chain.has_known_gaps(step, kChainPackets - 1, count - 1)) {
    GRADOPS_UNROLL
    for (int p = 0; p < kChainPackets; ++p) {
      GRADOPS_UNROLL
      for (int e = 0; e < count; ++e) elements[p][e] = read(first + chain.offset(p) + e * kWarp);
    }
  } else {
    GRADOPS_UNROLL
    for (int p = 0; p < kChainPackets; ++p) {
      if (!chain.has(p)) break;
      GRADOPS_UNROLL
      for (int e = 0; e < count; ++e) {
        if (chain.has(p, e)) elements[p][e] = read(first + chain.offset(p, e) * step);
      }
    }
  }
  Packets<Stored> packets;
  GRADOPS_UNROLL
  for (int p = 0; p < kChainPackets; ++p) packets.at[p] = packet_of(elements[p]);
  return packets;
}

// `step` is the stride along the row.
template <class Stored>
GRADOPS_INLINE Packets<Stored> load_chain(const Stored* row, int64_t step, bool in_packets, const Chain& chain) {
  Packets<Stored> packets = {};
  if (in_packets) {
    GRADOPS_UNROLL
    for (int p = 0; p < kChainPackets; ++p) {
      if (chain.has(p))
        packets.at[p] = read(reinterpret_cast<const Packet<Stored>*>(row + chain.first + chain.offset(p)));
    }
  } else if (step == 0 && chain.has(0)) {  // broadcast, like the gradient of a sum
    Stored elements[Packet<Stored>::kElements];
    const Stored only = read(row);
    GRADOPS_UNROLL
    for (Stored& element : elements) element = only;
    GRADOPS_UNROLL
    for (Packet<Stored>& packet : packets.at) packet = packet_of(elements);
  } else {
    packets = gather(row + chain.first * step, step, chain);
  }
  return packets;
}

template <class Stored>
GRADOPS_INLINE void store_packet(Stored* row, int64_t step, bool in_packets, const Chain& chain, int p,
                                 const Packet<Stored>& packet) {
  if (in_packets) return write(reinterpret_cast<Packet<Stored>*>(row + chain.first + chain.offset(p)), packet);
  constexpr int count = Packet<Stored>::kElements;
  Stored elements[count];
  memcpy(elements, packet.words, sizeof elements);
  if (chain.has_known_gaps(step, p, count - 1)) {
    GRADOPS_UNROLL
    for (int e = 0; e < count; ++e) write(row + chain.first + chain.offset(p) + e * kWarp, elements[e]);
  } else {
    GRADOPS_UNROLL
    for (int e = 0; e < count; ++e) {
      if (chain.has(p, e)) write(row + chain.first * step + chain.offset(p, e) * step, elements[e]);
    }
  }
}

// Calls visit with a null pointer to the element type. The empty asm forces a branch: the compiler would otherwise use
// selects, which cost two instructions per element.
template <class Stored, class Visit> GRADOPS_INLINE void with_stored([[maybe_unused]] Type type, Visit visit) {
  if constexpr (!std::is_same_v<Stored, AnyHalf>) {
    visit(static_cast<Stored*>(nullptr));
  } else if (type == Type::kFloat16) {
    asm volatile("");
    visit(static_cast<Float16*>(nullptr));
  } else {
    visit(static_cast<BFloat16*>(nullptr));
  }
}

}  // namespace gradops::backends::cuda::GRADOPS_PLATFORM
