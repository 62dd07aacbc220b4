#include "backends/cuda/run.h"

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include "backends/cuda/kernels.h"
#include "backends/cuda/work.h"

namespace gradops::backends::cuda {
namespace {

// The plan travels as the kernel's argument. With no copy and no wait, a CUDA graph can capture the launch.
template <class... Arguments> void launch_on(int device, const Arguments&... arguments) {
  const c10::cuda::CUDAGuard guard(static_cast<c10::DeviceIndex>(device));
  device::launch(arguments..., c10::cuda::getCurrentCUDAStream().stream());
  C10_CUDA_KERNEL_LAUNCH_CHECK();
}

}  // namespace

void run(const PointwisePlan& plan, int device) { launch_on(device, plan); }
void run(const MatrixPlan& plan, int device) { launch_on(device, plan); }

// The allocator lends freed memory only to later work on the same stream, so the launches need not be waited for.
void run(const RowPlan& plan, int device) {
  const c10::cuda::CUDAGuard guard(static_cast<c10::DeviceIndex>(device));
  const c10::DataPtr workspace = c10::cuda::CUDACachingAllocator::get()->allocate(workspace_bytes(plan));
  launch_on(device, plan, workspace.get());
}

}  // namespace gradops::backends::cuda
