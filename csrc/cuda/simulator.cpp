#include "cuda/simulator.h"

#include "cuda/kernels.h"

void gradops::cuda::simulate(const Plan& plan, KernelId id) { simulated::launch(plan, id, nullptr); }
void gradops::cuda::simulate(const linalg::Plan& plan) { simulated::launch(plan, nullptr); }
