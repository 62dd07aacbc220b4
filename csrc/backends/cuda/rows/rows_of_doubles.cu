#include "backends/cuda/rows/launch.h"

namespace gradops::backends::cuda::GRADOPS_PLATFORM {

void launch_on_doubles(const RowPlan& plan, const Stream& stream) { launch_rows<double>(plan, stream); }

}  // namespace gradops::backends::cuda::GRADOPS_PLATFORM
