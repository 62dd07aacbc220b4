// Small kernels that show what the simulator catches. Prints what came of each.
#include <cstdio>
#include <set>
#include <stdexcept>

#include "backends/simulator/platform.h"

using namespace gradops::backends;
using namespace cuda::simulated;

using Body = void (*)();

struct Thread {
  static constexpr int kMostThreads = 64;
  static void run(const Body& body) { body(); }
};

alignas(32) int numbers[512];

void launch(Body body, cuda::Grid grid = {2, 64, 64 * sizeof(int)}) { start<Thread>(body, grid, {}); }

void report(const char* name, Body body, cuda::Grid grid = {2, 64, 64 * sizeof(int)}) {
  try {
    std::set<int> outcomes;
    int64_t sectors = 0;
    for (int run = 0; run < 20; ++run) {
      numbers[0] = 0;
      sectors = simulator::count_launches([=] { launch(body, grid); })[0].sectors;
      outcomes.insert(numbers[0]);
    }
    std::printf("%s: %s, %ld sectors\n", name, outcomes.size() > 1 ? "varies" : std::to_string(numbers[0]).c_str(),
                sectors);
  } catch (const std::logic_error& error) {
    std::printf("%s: %s\n", name, error.what());
  }
}

template <bool kWaits> void read_the_last_threads_word() {
  shared_memory<int>()[thread_index()] = thread_index();
  if (kWaits) sync_block();
  if (thread_index() == 0) numbers[0] = shared_memory<int>()[63];
}

int main() {
  report("barrier", read_the_last_threads_word<true>);
  report("race", read_the_last_threads_word<false>);
  report("early exit", [] {
    if (thread_index() != 5) sync_block();
  });
  report("two barriers", [] {
    if (thread_index() < 32) return sync_block();
    sync_block();
  });
  report("partial shuffle", [] {
    if (thread_index() % 8 != 0) shuffle(1, 0, 8);
  });
  report("shuffles", [] {
    int sum = thread_index();
    for (int bits = 1; bits < 16; bits *= 2) sum += shuffle_xor(sum, bits);
    if (thread_index() == 19) numbers[0] = sum;
  });
  report("too much shared memory", [] {}, {1, 64, cuda::kPlainSharedBytes + 1});
  report("misaligned", [] { read(reinterpret_cast<const double*>(numbers + 1)); });
  report("coalesced", [] { read(numbers + thread_index()); });
  report("strided", [] { read(numbers + 8 * thread_index()); });
}
