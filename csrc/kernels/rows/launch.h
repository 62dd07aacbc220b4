// Dispatches a plan to its algorithm.
#pragma once

#include "all_rows.h"

namespace gradops::kernels::rows {

template <class Launch> struct InTypeOfPlan {
  template <class Algorithm, class... Arguments> static void run(const RowPlan& plan, Arguments... arguments) {
    plan.type == Type::kFloat64 ? Launch::template run<Algorithm, double>(plan, arguments...)
                                : Launch::template run<Algorithm, float>(plan, arguments...);
  }
};

// Calls Launch::run<Algorithm, T>(plan, arguments...) for a plan's algorithm, and the type that it computes in.
template <class Launch, class... Arguments> void launch(const RowPlan& plan, Arguments... arguments) {
  AllAlgorithms::launch<InTypeOfPlan<Launch>>(plan.algorithm, plan, arguments...);
}

}  // namespace gradops::kernels::rows
