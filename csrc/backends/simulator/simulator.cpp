// Runs plans on host memory with the CUDA kernels' own code, thread by thread. Tests choose it like an instruction set.
#include <vector>

#include "backends/cpu/targets.h"
#include "backends/cuda/kernels.h"
#include "backends/cuda/work.h"

namespace gradops::backends::simulator {
namespace {

constexpr HostBackend kSimulator{[](const PointwisePlan& plan) { cuda::simulated::launch(plan, nullptr); },
                                 [](const MatrixPlan& plan) { cuda::simulated::launch(plan, nullptr); },
                                 [](const RowPlan& plan) {
                                   std::vector<unsigned char> workspace(cuda::workspace_bytes(plan),
                                                                        0xff);  // NaN, wherever it is read too early
                                   cuda::simulated::launch(plan, workspace.data(), nullptr);
                                 }};

[[maybe_unused]] const bool kIsOffered = (cpu::add_target("cuda-simulator", kSimulator), true);

}  // namespace
}  // namespace gradops::backends::simulator
