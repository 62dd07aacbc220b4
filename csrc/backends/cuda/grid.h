// What the host knows of a launch.
#pragma once

#include <bit>
#include <cstdint>
#include <functional>

namespace gradops::backends::cuda {

constexpr int kWarp = 32, kBlockThreads = 256;
constexpr int kPacketBytes = 16;  // the widest load and store of a thread
constexpr int kSectorBytes = 32;  // the least that a GPU moves to or from its memory
// What a block may have without asking. Some 3 KB more are reserved, so that four such blocks share an H100's 228 KB.
constexpr int kPlainSharedBytes = 48 << 10;

struct Grid {
  int64_t blocks;
  int threads = kBlockThreads, shared_bytes = 0;
};

// Where launches go. The simulator lowers the limits, so that small tensors take the paths of large ones.
struct Stream {
  void* handle;                            // a cudaStream_t
  std::function<void*(size_t)> workspace;  // lends memory until the plan's last kernel ends
  int64_t filling_threads = 1 << 17;       // half of what an H100 holds. A constant keeps sums the same on all GPUs.
  int64_t reach = int64_t{1} << 31;        // in bytes, of the 32-bit offsets
};

constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

// The least power of two that is `count` or more, or else `most`, which is one too.
constexpr int power_of_two_for(int64_t count, int most) {
  return count >= most ? most : static_cast<int>(std::bit_ceil(static_cast<uint32_t>(count)));
}

}  // namespace gradops::backends::cuda
