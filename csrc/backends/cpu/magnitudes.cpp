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

}  // namespace

bool has_magnitude(const MagnitudeRange& range, const void* elements, int64_t count) {
  const auto search_in = range.size == 4 ? search<uint32_t> : range.size == 8 ? search<uint64_t> : search<uint16_t>;
  return search_in(range, static_cast<const char*>(elements), count);
}

}  // namespace gradops::backends::cpu::GRADOPS_TARGET
