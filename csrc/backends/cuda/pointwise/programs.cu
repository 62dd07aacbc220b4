// Launches the kernels that interpret programs. They share one file, since each needs the code of every rule.
#include "backends/cuda/pointwise/repeats.h"

namespace gradops::backends::cuda::GRADOPS_PLATFORM {

template <Precision kPrecision>
void start_program(const PointwisePlan& plan, const PointwiseWork& piece, const Stream& stream) {
  using Thread = ProgramThread<kPrecision>;
  ProgramWork work{
      piece,        plan.input_count, plan.output_count, 0, piece.has_only_vectors && piece.walk.inner_dims == 0,
      *plan.program};
  for (int k = 0; k < kFirstOutput + plan.output_count; ++k) {
    if (k < plan.input_count || k >= kFirstOutput)
      work.is_packed &= piece.operands.access[k] == Access::kVector && piece.operands.types[k] == plan.output_types[0];
  }
  work.slots = close_gaps(work.program, plan.input_count, plan.output_count);
  const int threads = threads_for(work.slots, Thread::kMostThreads);
  start<Thread>(work, {divide_up(piece.walk.count, threads * Thread::kQuads), threads, bytes_for(work.slots, threads)},
                stream);
}

void launch_program(const PointwisePlan& plan, const Stream& stream) {
  start_pieces({plan}, stream, nullptr,
               plan.precision == kernels::kDouble ? start_program<kernels::kDouble>
               : plan.precision == kernels::kHalf ? start_program<kernels::kHalf>
                                                  : start_program<kernels::kSingle>);
}

void launch(const RepeatPlan& plan, const Stream& stream) {
  plan.precision == kernels::kDouble ? start_repeats<kernels::kDouble>(plan, stream)
                                     : start_repeats<kernels::kSingle>(plan, stream);
}

}  // namespace gradops::backends::cuda::GRADOPS_PLATFORM
