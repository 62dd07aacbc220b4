#include "backends/cuda/run.h"

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include "backends/cuda/kernels.h"

namespace gradops::backends::cuda {
namespace {

// The plan travels as the kernel's argument. With no copy and no wait, a CUDA graph can capture the launch. The
// allocator lends freed memory only to later work on the same stream, so the workspace needs no wait either.
template <class Plan> void launch_on(int device, const Plan& plan) {
  const c10::cuda::CUDAGuard guard(static_cast<c10::DeviceIndex>(device));
  c10::DataPtr workspace;
  const auto lend = [&](size_t bytes) {
    return (workspace = c10::cuda::CUDACachingAllocator::get()->allocate(bytes)).get();
  };
  device::launch(plan, {c10::cuda::getCurrentCUDAStream().stream(), lend});
  C10_CUDA_KERNEL_LAUNCH_CHECK();
}

}  // namespace

void run(const PointwisePlan& plan, int device) { launch_on(device, plan); }
void run(const MatrixPlan& plan, int device) { launch_on(device, plan); }
void run(const RowPlan& plan, int device) { launch_on(device, plan); }
void run(const PairPlan& plan, int device) { launch_on(device, plan); }
void run(const RepeatPlan& plan, int device) { launch_on(device, plan); }

}  // namespace gradops::backends::cuda
