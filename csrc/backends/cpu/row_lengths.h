// The row lengths at which the loop strategy, and so the order of summation, changes.
#pragma once

#include <cstdint>

namespace gradops::backends::cpu {

constexpr int64_t kLongestShort = 128;

// A short row gets one lane, even if that takes a transpose. A row that fills whole registers can be read in place, so
// for it the long-row loop is faster from a smaller length on.
constexpr bool is_short(int64_t length) { return length <= (length % 16 == 0 ? 16 : kLongestShort); }

// Interleaved rows up to this length are used where they lie. Longer ones would overflow a cache set between passes.
constexpr int64_t kLongestInterleaved = 32;

// A scan gives each row one lane, unless it is so long that there are seldom enough rows for the lanes.
constexpr bool is_split(int64_t length) { return length > 8192; }

// A long row is summed in segments of this length, which threads may share.
constexpr int64_t kSegment = 16384;

}  // namespace gradops::backends::cpu
