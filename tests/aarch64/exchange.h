// What send_plans.cpp and serve_plans.cpp agree on. A request is a Request, its plan, and the memory of each operand.
// The answer is that memory again. Both architectures lay these structs out alike.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <vector>

#include "kernels/matrices/plan.h"
#include "kernels/rows/plan.h"

namespace gradops::exchange {

struct Request {
  bool is_of_rows, along;
  int64_t begin, end;
};

inline void send(std::FILE* to, const void* data, size_t bytes) {
  if (std::fwrite(data, 1, bytes, to) != bytes) std::abort();
}

inline void receive(std::FILE* from, void* data, size_t bytes) {
  if (std::fread(data, 1, bytes, from) != bytes) std::abort();
}

// Calls visit(data, bytes) for each operand that has memory. It may change the pointer.
template <class Visit> void for_each_operand(kernels::rows::RowPlan& plan, Visit visit) {
  for (auto& x : plan.operands) {
    if (!x.data) continue;
    const int64_t last =
        (plan.outer - 1) * x.outer_stride + (plan.inner - 1) * x.inner_stride + (plan.length - 1) * x.step;
    visit(x.data, (last + 1) * kernels::size_of(x.type));
  }
}

template <class Visit> void for_each_operand(kernels::matrices::MatrixPlan& plan, Visit visit) {
  for (auto& x : plan.operands) {
    if (!x.data || x.rows * x.columns == 0) continue;
    const int64_t last =
        (plan.count - 1) * x.batch_stride + (x.rows - 1) * x.row_stride + (x.columns - 1) * x.column_stride;
    visit(x.data, (last + 1) * x.element_size);
  }
}

}  // namespace gradops::exchange
