// Runs one program again and again, for a scan or a search for roots. A thread keeps its lanes from start to end, so it
// reads only what it has written itself.
#pragma once

#include "backends/cuda/pointwise/program_thread.h"
#include "kernels/loops/plan.h"
#include "kernels/loops/root_search.h"

namespace gradops::backends::cuda::GRADOPS_PLATFORM {

struct RepeatWork {
  RepeatPlan plan;
  int slots;  // the last five are those of a search
};
static_assert(sizeof(RepeatWork) <= 4096);

template <Precision kPrecision> struct RepeatThread : ProgramThread<kPrecision> {
  using Base = ProgramThread<kPrecision>;
  using typename Base::T, typename Base::Values;
  using V = math::Number<T>;
  static constexpr int kMostThreads = 64, kLeastBlocks = 4, kLanes = 2 * Base::kPerPacket, kSearchSlots = 5;

  // A lane beyond the end repeats the thread's first one.
  GRADOPS_INLINE void load(const RepeatPlan::Operand& x, int64_t step, int slot) const {
    Values values;
    GRADOPS_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      const int64_t lane = first + i * block_threads() < work.plan.lanes ? first + i * block_threads() : first;
      values.at[i] =
          x.data ? read(reinterpret_cast<const T*>(x.data + step * x.advance) + lane) : static_cast<T>(x.number);
    }
    Base::store(values, own + slot * kSlotBytes);
  }

  GRADOPS_INLINE void save(const RepeatPlan::Operand& x, int64_t step, int slot) const {
    const Values values = Base::values_at(own + slot * kSlotBytes);
    GRADOPS_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      if (const int64_t lane = first + i * block_threads(); lane < work.plan.lanes)
        write(reinterpret_cast<T*>(x.data + step * x.advance) + lane, values.at[i]);
    }
  }

  GRADOPS_INLINE int unknown() const {
    return work.plan.unknown < work.plan.input_count ? work.plan.unknown : work.slots - 1;
  }

  // These three are for find_roots.
  GRADOPS_INLINE void evaluate() const { Base::run_steps(work.plan.program, own); }

  template <class Visit> GRADOPS_INLINE bool narrow(Visit visit) const { return update(visit); }
  template <class Visit> GRADOPS_INLINE bool update(Visit visit) const {
    bool goes_on = false;
    GRADOPS_NO_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      const uint32_t place = own + i / Base::kPerPacket * kRowBytes + i % Base::kPerPacket * sizeof(T);
      const auto entry = [&](int slot) GRADOPS_LAMBDA -> Packet<T, 1>& {
        return Base::template at<Packet<T, 1>>(place + slot * kSlotBytes);
      };
      const auto get = [&](int slot) GRADOPS_LAMBDA {
        T x;
        return Packet<T, 1>(entry(slot)).unpack(&x), V::load(&x);
      };
      const auto set = [&](int slot, V value) GRADOPS_LAMBDA {
        T x;
        value.store(&x), entry(slot) = Packet<T, 1>::of(&x);
      };
      const int a = work.slots - kSearchSlots;
      kernels::loops::Search<V> search{get(unknown()), get(a), get(a + 2), get(a + 1), get(a + 3)};
      goes_on |= visit(search, get(work.plan.input_count));
      set(unknown(), search.x), set(a, search.a), set(a + 2, search.fa), set(a + 1, search.b), set(a + 3, search.fb);
    }
    return goes_on;
  }

  GRADOPS_INLINE static void run(const RepeatWork& work) {
    const RepeatPlan& plan = work.plan;
    Base::share_constants(plan.program);
    const RepeatThread self{
        {}, work, int64_t{block_index()} * block_threads() * kLanes + thread_index(), Base::first_slot(work.slots)};
    if (self.first >= plan.lanes) return;
    GRADOPS_NO_UNROLL
    for (int64_t step = 0; step < plan.length; ++step) {
      GRADOPS_NO_UNROLL
      for (int k = 0; k < plan.input_count; ++k) {
        if (step == 0 || plan.inputs[k].advance != 0) self.load(plan.inputs[k], step, k);
      }
      if (plan.finds_root) {
        GRADOPS_NO_UNROLL
        for (int k = 0; k < 2; ++k) self.load(plan.bounds[k], 0, work.slots - kSearchSlots + k);
        kernels::loops::find_roots(self);
        return self.save(plan.outputs[0], 0, self.unknown());
      }
      self.evaluate();
      GRADOPS_NO_UNROLL
      for (int k = 0; k < plan.output_count; ++k) self.save(plan.outputs[k], step, plan.input_count + k);
    }
  }

  const RepeatWork& work;
  int64_t first;  // of its lanes, which are a block apart
  uint32_t own;
};

template <Precision kPrecision> void start_repeats(const RepeatPlan& plan, const Stream& stream) {
  using Thread = RepeatThread<kPrecision>;
  RepeatWork work{plan};
  work.slots =
      close_gaps(work.plan.program, plan.input_count, plan.output_count) + plan.finds_root * Thread::kSearchSlots;
  const int threads = threads_for(work.slots, Thread::kMostThreads);
  start<Thread>(work, {divide_up(plan.lanes, threads * Thread::kLanes), threads, bytes_for(work.slots, threads)},
                stream);
}

}  // namespace gradops::backends::cuda::GRADOPS_PLATFORM
