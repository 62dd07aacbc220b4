// The lengths at which the loop over a row changes its order.
#pragma once

#include <cstdint>

namespace gradops::backends::cpu {

constexpr int64_t kLongestShort = 128;

// A short row gets one lane, even if that takes transposing it. Whole registers can be read where they lie, which pays
// sooner.
constexpr bool is_short(int64_t length) { return length <= (length % 16 == 0 ? 16 : kLongestShort); }

// A long row is summed in segments of this length, which threads may share.
constexpr int64_t kSegment = 16384;

}  // namespace gradops::backends::cpu
