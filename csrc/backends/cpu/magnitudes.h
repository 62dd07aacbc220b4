// The search for an element whose magnitude lies in a range.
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

namespace portable {
FindMagnitude has_magnitude;
}
namespace avx2 {
FindMagnitude has_magnitude;
}
namespace avx512 {
FindMagnitude has_magnitude;
}

}  // namespace gradops::backends::cpu
