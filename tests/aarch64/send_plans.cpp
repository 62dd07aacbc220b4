// A part of the build for tests. If GRADOPS_PLAN_SERVER is a command that runs serve_plans.cpp, this offers the
// instruction set "served", whose row and matrix kernels run there.
#include <spawn.h>
#include <sys/socket.h>
#include <unistd.h>

#include <mutex>

#include "backends/cpu/targets.h"
#include "exchange.h"

namespace gradops::exchange {
namespace {

using namespace backends;

const char* const kCommand = std::getenv("GRADOPS_PLAN_SERVER");

struct Server {
  Server() {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0) std::abort();
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    for (const int stream : {STDIN_FILENO, STDOUT_FILENO}) posix_spawn_file_actions_adddup2(&actions, ends[1], stream);
    const char* words[] = {"sh", "-c", kCommand, nullptr};
    pid_t process;
    if (posix_spawnp(&process, "sh", &actions, nullptr, const_cast<char**>(words), environ) != 0) std::abort();
    close(ends[1]);
    to = fdopen(ends[0], "w"), from = fdopen(ends[0], "r");
  }
  std::FILE *to, *from;
  std::mutex mutex;
};

Server& the_server() {
  static Server server;
  return server;
}

template <class Plan> void run_on_server(Request request, Plan plan) {
  Server& server = the_server();
  const std::lock_guard lock(server.mutex);
  send(server.to, &request, sizeof request);
  send(server.to, &plan, sizeof plan);
  std::vector<std::vector<char>> sent;
  for_each_operand(plan, [&](void* data, int64_t bytes) {
    sent.emplace_back(static_cast<char*>(data), static_cast<char*>(data) + bytes);
    send(server.to, data, bytes);
  });
  std::fflush(server.to);
  // Only what changed is written, since the operands may share memory.
  for_each_operand(plan, [&, before = sent.begin()](void* data, int64_t bytes) mutable {
    std::vector<char> after(bytes);
    receive(server.from, after.data(), bytes);
    for (int64_t i = 0; i < bytes; ++i) {
      if (after[i] != (*before)[i]) static_cast<char*>(data)[i] = after[i];
    }
    ++before;
  });
}

bool offer() {
  cpu::Target target = cpu::available_targets()[0];
  target.name = "served";
  target.run_rows = [](const RowPlan& plan, const cpu::RowSchedule& schedule, int64_t begin, int64_t end) {
    run_on_server({true, schedule.along, begin, end}, plan);
  };
  target.run_matrices = [](const MatrixPlan& plan, int64_t begin, int64_t end) {
    run_on_server({false, false, begin, end}, plan);
  };
  return cpu::add_target(target), true;
}

[[maybe_unused]] const bool kIsOffered = kCommand && offer();

}  // namespace
}  // namespace gradops::exchange
