// Runs plans on host memory with the CUDA kernels' own code. Tests choose it like an instruction set.
#include <memory>

#include "backends/cpu/targets.h"
#include "backends/cuda/kernels.h"

namespace gradops::backends::simulator {
namespace {

template <class Plan> void run(const Plan& plan) {
  static constexpr std::align_val_t kAlignment{512};  // that of torch's CUDA allocator
  std::shared_ptr<char> workspace;
  const auto lend = [&](size_t bytes) {
    workspace.reset(new (kAlignment) char[bytes], [](char* memory) { operator delete[](memory, kAlignment); });
    return std::fill_n(workspace.get(), bytes, '\xff') - bytes;  // NaN, so that a read before the write shows
  };
  cuda::simulated::launch(plan, {nullptr, lend, /*filling_threads=*/1 << 11, /*reach=*/1 << 22});
}

constexpr HostBackend kSimulator{run, run, run, run, run};

[[maybe_unused]] const bool kIsOffered = (cpu::add_target({.name = "cuda-simulator", .substitute = &kSimulator}), true);

}  // namespace
}  // namespace gradops::backends::simulator
