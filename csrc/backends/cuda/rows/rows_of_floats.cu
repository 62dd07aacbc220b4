#include "backends/cuda/kernels.h"
#include "backends/cuda/rows/launch.h"

namespace gradops::backends::cuda::GRADOPS_PLATFORM {

void launch(const RowPlan& plan, const Stream& stream) {
  if (plan.type == Type::kFloat32) return launch_rows<float>(plan, stream);
  plan.type == Type::kFloat64 ? launch_on_doubles(plan, stream) : launch_on_halves(plan, stream);
}

}  // namespace gradops::backends::cuda::GRADOPS_PLATFORM
