// Compiled once for each instruction set.
#include "backends/cpu/magnitudes.h"

#include <cstring>

#include "math/config.h"

namespace gradops::backends::cpu::GRADOPS_TARGET {
namespace {

template <class Bits> bool search(const MagnitudeRange& range, const char* elements, int64_t count) {
  using Vector [[gnu::vector_size(64)]] = Bits;
  constexpr int64_t kLanes = sizeof(Vector) / sizeof(Bits);
  const Bits first = range.first, width = range.width;
  Vector nearest[2] = {~Vector{}, ~Vector{}};  // two, to hide the latency of the minimum
  int64_t i = 0;
  for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
    for (int k = 0; k < 2; ++k) {
      Vector x;
      std::memcpy(&x, elements + (i + k * kLanes) * sizeof(Bits), sizeof x);
      x = x + x - first;
      nearest[k] = x < nearest[k] ? x : nearest[k];
    }
  }
  bool found = false;
  nearest[0] = nearest[0] < nearest[1] ? nearest[0] : nearest[1];
  for (int k = 0; k < kLanes; ++k) found |= nearest[0][k] <= width;
  for (; i < count; ++i) {
    Bits x;
    std::memcpy(&x, elements + i * sizeof x, sizeof x);
    found |= Bits(x + x - first) <= width;
  }
  return found;
}

// A bit for each of 64 elements.
template <class Bits> uint64_t bits_of_matches(const MagnitudeRange& range, const char* elements) {
  uint8_t matches[64];
  for (int k = 0; k < 64; ++k) {
    Bits x;
    std::memcpy(&x, elements + k * sizeof x, sizeof x);
    matches[k] = Bits(x + x - Bits(range.first)) <= Bits(range.width);
  }
  uint64_t bits = 0;
  GRADOPS_UNROLL
  for (int k = 0; k < 64; k += 8) {
    uint64_t bytes;
    std::memcpy(&bytes, matches + k, sizeof bytes);
    bits |= bytes * 0x0102040810204080 >> 56 << k;  // the product has the low bit of byte i in its bit 56 + i
  }
  return bits;
}

template <class Bits>
int64_t list(const MagnitudeRange& range, const char* elements, int64_t begin, int64_t end, int64_t* places) {
  int64_t found = 0;
  for (int64_t i = begin; i < end; i += 64) {
    uint64_t bits;
    if (i + 64 <= end) {
      bits = bits_of_matches<Bits>(range, elements + i * sizeof(Bits));
    } else {
      char last[64 * sizeof(Bits)] = {};
      std::memcpy(last, elements + i * sizeof(Bits), (end - i) * sizeof(Bits));
      bits = bits_of_matches<Bits>(range, last) & ((uint64_t{1} << (end - i)) - 1);
    }
    for (; bits; bits &= bits - 1) places[found++] = i + __builtin_ctzll(bits);
  }
  return found;
}

}  // namespace

int64_t list_magnitudes(const MagnitudeRange& range, const void* elements, int64_t begin, int64_t end,
                        int64_t* places) {
  const auto list_in = range.size == 4 ? list<uint32_t> : range.size == 8 ? list<uint64_t> : list<uint16_t>;
  return list_in(range, static_cast<const char*>(elements), begin, end, places);
}

bool has_magnitude(const MagnitudeRange& range, const void* elements, int64_t count) {
  const auto search_in = range.size == 4 ? search<uint32_t> : range.size == 8 ? search<uint64_t> : search<uint16_t>;
  return search_in(range, static_cast<const char*>(elements), count);
}

}  // namespace gradops::backends::cpu::GRADOPS_TARGET
