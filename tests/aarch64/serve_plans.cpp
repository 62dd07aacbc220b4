// Runs the row and matrix kernels for send_plans.cpp, which is in a process of another architecture.
#include "backends/cpu/kernels.h"
#include "exchange.h"

using namespace gradops::backends;
using namespace gradops::exchange;

template <class Plan, class Run> void serve(Run run) {
  Plan plan;
  receive(stdin, &plan, sizeof plan);
  std::vector<std::vector<char>> operands;
  for_each_operand(plan, [&](auto& data, int64_t bytes) {
    data = operands.emplace_back(bytes).data();
    receive(stdin, data, bytes);
  });
  run(plan);
  for (const auto& memory : operands) send(stdout, memory.data(), memory.size());
  std::fflush(stdout);
}

int main() {
  for (Request r; std::fread(&r, sizeof r, 1, stdin) == 1;) {
    if (r.is_of_rows) {
      serve<RowPlan>([&](const RowPlan& plan) { cpu::portable::run_rows(plan, {r.along}, r.begin, r.end); });
    } else {
      serve<MatrixPlan>([&](const MatrixPlan& plan) { cpu::portable::run_matrices(plan, r.begin, r.end); });
    }
  }
}
