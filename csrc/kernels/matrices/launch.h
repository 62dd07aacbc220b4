// Dispatches a plan to its algorithm.
#pragma once

#include "all_matrices.h"

namespace gradops::kernels::matrices {

// Only sizes 2 to 4 are compile-time constants. Beyond, that gains little next to the cost of loads and stores.
template <class Launch, class T> struct InSizeOfPlan {
  template <class Algorithm, class... Arguments> static void run(const MatrixPlan& plan, Arguments... arguments) {
    if constexpr (!std::is_base_of_v<AnySize, Algorithm>) {
      const int64_t n = plan.is_oblong ? 0 : plan.size();
      if (n == 2) return Launch::template run<Algorithm, Size<2>, T>(plan, arguments...);
      if (n == 3) return Launch::template run<Algorithm, Size<3>, T>(plan, arguments...);
      if (n == 4) return Launch::template run<Algorithm, Size<4>, T>(plan, arguments...);
    }
    Launch::template run<Algorithm, Size<kLargestSize>, T>(plan, arguments...);
  }
};

// Calls Launch::run<Algorithm, Size, T>(plan, arguments...) for a plan's algorithm, size and type.
template <class Launch, class... Arguments> void launch(const MatrixPlan& plan, Arguments... arguments) {
  plan.is_double ? AllAlgorithms::launch<InSizeOfPlan<Launch, double>>(plan.algorithm, plan, arguments...)
                 : AllAlgorithms::launch<InSizeOfPlan<Launch, float>>(plan.algorithm, plan, arguments...);
}

}  // namespace gradops::kernels::matrices
