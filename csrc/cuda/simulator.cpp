#include "cuda/simulator.h"

#include <vector>

#include "cuda/kernels.h"
#include "cuda/work.h"

void gradops::cuda::simulate(const Plan& plan, KernelId id) { simulated::launch(plan, id, nullptr); }
void gradops::cuda::simulate(const linalg::Plan& plan) { simulated::launch(plan, nullptr); }

void gradops::cuda::simulate(const reduce::Plan& plan) {
  std::vector<unsigned char> workspace(workspace_bytes(plan), 0xff);  // NaN, wherever it is read too early
  simulated::launch(plan, workspace.data(), nullptr);
}
