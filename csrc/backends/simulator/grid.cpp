#include "backends/simulator/grid.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <memory>
#include <numeric>
#include <random>
#include <set>
#include <span>
#include <stdexcept>
#include <utility>

#include "backends/simulator/fiber.h"

namespace gradops::backends::simulator {
namespace {

using cuda::kWarp;

struct Thread {
  Place place;
  Fiber* fiber = nullptr;  // from its start to its end
  bool waits = false;
  int source = 0;
  uint64_t value = 0, result = 0;
  Site site;
  std::vector<std::pair<uint64_t, std::pair<uintptr_t, size_t>>> accesses;  // by site
};

bool is_same(const Site& a, const Site& b) {
  return a.line() == b.line() && a.column() == b.column() &&
         (a.file_name() == b.file_name() || std::strcmp(a.file_name(), b.file_name()) == 0);
}

std::string describe(const char* reason, const Site& site) {
  return std::string("CUDA simulator: ") + reason + ", at " + site.file_name() + ":" + std::to_string(site.line());
}

// Counts a warp's memory sectors. The n-th accesses of its lanes from one source line count as one instruction.
int64_t count_sectors(std::span<const Thread> warp) {
  std::set<std::tuple<uint64_t, int, uintptr_t>> sectors;
  for (const Thread& thread : warp) {
    std::map<uint64_t, int> passes;
    for (const auto& [site, bytes] : thread.accesses) {
      const int pass = passes[site]++;
      for (const uintptr_t byte : {bytes.first, bytes.first + bytes.second - 1}) {
        sectors.emplace(site, pass, byte / cuda::kSectorBytes);
      }
    }
  }
  return std::ssize(sectors);
}

// Runs one block at a time, in a random order.
class Scheduler {
 public:
  void run(const Kernel& kernel, const cuda::Grid& grid, const void* argument) {
    kernel_ = &kernel, argument_ = argument;
    std::vector<unsigned> blocks(grid.blocks);
    std::iota(blocks.begin(), blocks.end(), 0);
    std::ranges::shuffle(blocks, random_);
    for (const unsigned block : blocks) run_block(grid, block);
  }

  uint64_t meet(Group group, uint64_t value, int source, Site site) {
    Thread& self = *current_;
    const size_t size = group == Group::kWarp ? kWarp : threads_.size();
    const size_t index = &self - threads_.data(), first = index - index % size;
    self.waits = true, self.value = value, self.source = source, self.site = site;
    int& arrived = arrivals_[first + static_cast<int>(group)];
    if (static_cast<size_t>(++arrived) == size) {
      arrived = 0;
      release(std::span(threads_).subspan(first, size), site);
    }
    self.fiber->pause();
    return self.result;
  }

  void count_access(const void* address, size_t bytes, Site site) {
    const uint64_t key = reinterpret_cast<uintptr_t>(site.file_name()) << 16 ^ site.line();
    current_->accesses.push_back({key, {reinterpret_cast<uintptr_t>(address), bytes}});
  }

  [[noreturn]] void fail(const char* reason, Site site) {
    failure_ = describe(reason, site);
    for (;;) current_->fiber->pause();
  }

  std::vector<Launch>* launches = nullptr;  // while they are counted

 private:
  void run_block(const cuda::Grid& grid, unsigned block) {
    std::vector<char> shared(grid.shared_bytes, '\xff');  // all NaN, and exact in size, so that ASan sees overruns
    threads_.clear();
    const auto count = static_cast<unsigned>(grid.threads);
    for (unsigned thread = 0; thread < count; ++thread)
      threads_.push_back({{thread, block, count, shared.data(), launches != nullptr}});
    arrivals_.assign(threads_.size(), 0);
    for (Thread& thread : threads_) ready_.push_back(&thread);
    while (!ready_.empty() && failure_.empty()) {
      std::swap(ready_[random_() % ready_.size()], ready_.back());
      current_ = ready_.back();
      ready_.pop_back();
      if (!current_->fiber) current_->fiber = idle_fiber();
      running = current_->place;
      current_->fiber->resume();
    }
    const auto stuck = std::ranges::find(threads_, true, &Thread::waits);
    if (failure_.empty() && stuck != threads_.end())
      failure_ = describe("not all threads reach the barrier", stuck->site);
    if (!failure_.empty()) {
      ready_.clear(), idle_.clear(), fibers_.clear();
      throw std::logic_error(std::exchange(failure_, {}));
    }
    for (size_t first = 0; launches && first < threads_.size(); first += kWarp) {
      launches->back().sectors += count_sectors(std::span(threads_).subspan(first, kWarp));
    }
  }

  void release(std::span<Thread> members, const Site& site) {
    uint64_t any = 0;
    for (const Thread& member : members) {
      if (!is_same(member.site, site)) fail("the threads wait at different barriers", site);
      any |= member.value;
    }
    for (Thread& member : members) {
      member.result = member.source == kAnyOfThem ? any : members[member.source].value;
      member.waits = false;
      ready_.push_back(&member);
    }
  }

  // Most threads never wait, so a few fibers serve them all.
  Fiber* idle_fiber() {
    if (idle_.empty()) return fibers_.emplace_back(std::make_unique<Fiber>(serve)).get();
    Fiber* fiber = idle_.back();
    idle_.pop_back();
    return fiber;
  }

  static void serve();

  const Kernel* kernel_;
  const void* argument_;
  std::vector<Thread> threads_;
  std::vector<Thread*> ready_;
  Thread* current_;
  std::vector<int> arrivals_;  // per group, indexed by its first thread plus its Group value
  std::vector<std::unique_ptr<Fiber>> fibers_;
  std::vector<Fiber*> idle_;
  std::minstd_rand random_;
  std::string failure_;
};

thread_local Scheduler scheduler;

void Scheduler::serve() {
  for (Scheduler& self = scheduler;;) {
    self.kernel_->thread(self.argument_);
    self.idle_.push_back(self.current_->fiber);
    self.idle_.back()->pause();
  }
}

}  // namespace

void run_grid(const Kernel& kernel, const cuda::Grid& grid, std::string_view argument) {
  if (grid.blocks < 1 || grid.blocks > INT32_MAX || grid.threads < 1 || grid.threads % kWarp != 0 ||
      grid.threads > kernel.most_threads || grid.shared_bytes > cuda::kPlainSharedBytes) {
    throw std::logic_error("CUDA simulator: invalid configuration argument");
  }
  if (scheduler.launches) scheduler.launches->push_back({kernel.name, std::string(argument), grid, 0});
  scheduler.run(kernel, grid, argument.data());
}

std::vector<Launch> count_launches(const std::function<void()>& work) {
  std::vector<Launch> launches;
  const std::shared_ptr<void> restore(
      nullptr, [before = std::exchange(scheduler.launches, &launches)](void*) { scheduler.launches = before; });
  work();
  return launches;
}

uint64_t meet(Group group, uint64_t value, int source, Site site) { return scheduler.meet(group, value, source, site); }
void count_access(const void* address, size_t bytes, Site site) { scheduler.count_access(address, bytes, site); }
void fail(const char* reason, Site site) { scheduler.fail(reason, site); }

}  // namespace gradops::backends::simulator
