// The search for elements whose magnitudes lie in a range.
#pragma once

#include <cstdint>

namespace gradops::backends::cpu {

// Floats of `size` bytes are ordered as their bits are, once the sign is shifted out. The range is from `first` to
// `first + width`, in those shifted bits. It may wrap around, through NaN to 0.
struct MagnitudeRange {
  int size;
  uint64_t first, width;
};

using FindMagnitude = bool(const MagnitudeRange&, const void* elements, int64_t count);
// Writes the places of all such elements from `begin` to `end`, and returns their number.
using ListMagnitudes = int64_t(const MagnitudeRange&, const void* elements, int64_t begin, int64_t end,
                               int64_t* places);

namespace portable {
FindMagnitude has_magnitude;
ListMagnitudes list_magnitudes;
}  // namespace portable
namespace avx2 {
FindMagnitude has_magnitude;
ListMagnitudes list_magnitudes;
}  // namespace avx2
namespace avx512 {
FindMagnitude has_magnitude;
ListMagnitudes list_magnitudes;
}  // namespace avx512

}  // namespace gradops::backends::cpu
