// Runs a scan or a search for roots, tile by tile. Each value has a buffer, with a row of the tile's lanes for each of
// its times. The rows have no gaps, so even one series fills the registers wherever the state is not involved.
#include <numeric>

#include "backends/cpu/interpreter.h"
#include "backends/cpu/parallel.h"
#include "backends/cpu/run.h"
#include "kernels/loops/plan.h"

namespace gradops::backends::cpu {
namespace looping {

using kernels::loops::LoopPrograms;

constexpr int64_t rounded_up(int64_t count) { return (count + kGroup - 1) / kGroup * kGroup; }

// A tile has up to `runs` runs of `length` lanes that are neighbours along dimension 0, at up to `times` times.
struct LoopTiling {
  LoopTiling(const LoopPlan& plan, int64_t size) {
    outer = std::reduce(plan.sizes.begin() + 1, plan.sizes.end(), int64_t{1}, std::multiplies());
    const auto runs_along_time = [&](const LoopPlan::Operand& x) {
      return x.time_stride == size_of(x.type) && x.strides[0] > x.time_stride;
    };
    const bool transposes = std::ranges::any_of(plan.inputs, runs_along_time);
    // Some ten buffers fit the L1 cache. But a transposed operand is read by whole cache lines, for many lanes.
    // Whole steps need buffers only for the states, and follow each tensor through memory.
    const int64_t capacity = (takes_whole_steps(plan) ? 32768 : transposes ? 8192 : 4096) / size;
    const int64_t share = rounded_up(at::divup(outer * plan.sizes[0], at::get_num_threads()));
    const int64_t width = std::min(transposes && !plan.finds_root ? capacity * size / 64 : capacity, share);
    length = std::min(plan.sizes[0], rounded_up(at::divup(plan.sizes[0], at::divup(plan.sizes[0], width))));
    // A run of several cache lines is better followed through time, where the next run lies beside it.
    runs = length * size >= 512 && !plan.finds_root ? 1 : std::min(outer, width / length);
    times = takes_whole_steps(plan)
                ? 1
                : std::max<int64_t>(std::min({plan.length, capacity / (runs * length), kMostTimes}), 1);
    tiles_in_run = at::divup(plan.sizes[0], length), count = tiles_in_run * at::divup(outer, runs);
  }

  static constexpr int64_t kMostTimes = 256;  // more would only lengthen the lists of offsets
  int64_t outer, length, runs, times, tiles_in_run, count;
};

template <class T> class LoopWorker {
 public:
  LoopWorker(const LoopPlan& plan, const LoopTiling& tiling, const Target& target)
      : plan_(plan),
        programs_(*plan.programs),
        tiling_(tiling),
        target_(target),
        // A state has one more row, and a program may run on to the next multiple of kGroup.
        pitch_(rounded_up((tiling.times + (tiling.times > 1)) * tiling.runs * tiling.length) + 2 * kGroup),
        memory_((programs_.value_count + kSpare) * pitch_ + 64 / sizeof(T)),
        sums_(plan.sums.size(), std::vector<double>(pitch_)),
        is_number_(programs_.value_count),
        interpreters_(new Interpreter<T>[programs_.before.size() + programs_.within.size() + programs_.after.size()]) {
    T* first = memory_.data() + -reinterpret_cast<uintptr_t>(memory_.data()) % 64 / sizeof(T);
    for (int k = 0; k < programs_.value_count; ++k) buffers_.push_back(first + k * pitch_);
    homes_ = buffers_;
    spare_ = first + programs_.value_count * pitch_;
    Interpreter<T>* interpreter = interpreters_.get();
    for (const Parts* parts : {&programs_.before, &programs_.within, &programs_.after}) {
      for (const LoopPrograms::Part& part : *parts)
        interpreter++->load(*part.program, plan.precision, part.inputs.size(), part.outputs.size(), target);
    }
    if (takes_whole_steps(plan)) fetch_series();
    for (const LoopPlan::Operand& x : plan.inputs)
      is_number_[x.value] = !x.data && std::cmp_greater_equal(x.value, programs_.next.size());
  }

  void run(int64_t tile) {
    const int64_t first_run = tile / tiling_.tiles_in_run * tiling_.runs,
                  start = tile % tiling_.tiles_in_run * tiling_.length;
    runs_ = std::min(tiling_.runs, tiling_.outer - first_run),
    length_ = std::min(tiling_.length, plan_.sizes[0] - start);
    width_ = runs_ * length_;
    for (const auto& [operands, places] : {std::pair{&plan_.inputs, &inputs_},
                                           {&plan_.lasts, &lasts_},
                                           {&plan_.stacks, &stacks_},
                                           {&plan_.sums, &totals_}}) {
      places->resize(operands->size());
      for (size_t k = 0; k < operands->size(); ++k) locate((*places)[k], (*operands)[k], first_run, start);
    }
    for (const Place& x : inputs_) {
      if (x.operand->time_stride == 0) load(x, 0, tiling_.times);
    }
    plan_.finds_root ? search() : scan();
    for (const Place& x : lasts_) store(x, buffers_[x.operand->value], 0, 1);
  }

 private:
  using Parts = std::vector<LoopPrograms::Part>;
  static constexpr int kSpare = 4;  // buffers

  // Where an operand has the rows of a tile.
  struct Place {
    const LoopPlan::Operand* operand;
    char* first;
    const char* end;
    std::vector<int64_t> offsets;  // for each time and each run, in the order of the steps
    int64_t furthest;              // of the runs
  };

  void fetch_series() {
    for (size_t n = 0; n < programs_.within.size(); ++n) {
      const LoopPrograms::Part& part = programs_.within[n];
      const auto is_series = [&](const std::vector<LoopPlan::Operand>& among, int value) {
        return std::ranges::any_of(among, [=](const auto& x) { return x.value == value && x.time_stride != 0; });
      };
      interpreters_[programs_.before.size() + n].share_prefetches(
          [&](int k) { return is_series(plan_.inputs, part.inputs[k]); },
          [&](int k) { return is_series(plan_.stacks, part.outputs[k]); });
    }
  }

  void locate(Place& place, const LoopPlan::Operand& x, int64_t first_run, int64_t start) const {
    place.operand = &x;
    if (!x.data) return;
    place.first = x.data + start * x.strides[0], place.furthest = 0;
    place.end = x.data + size_of(x.type) + std::max<int64_t>(plan_.length - 1, 0) * x.time_stride;
    for (size_t d = 0; d < plan_.sizes.size(); ++d) place.end += (plan_.sizes[d] - 1) * x.strides[d];
    place.offsets.resize(tiling_.times * runs_);
    for (int64_t run = 0; run < runs_; ++run) {
      int64_t offset = 0;
      for (int64_t d = 1, index = first_run + run; index > 0; index /= plan_.sizes[d++])
        offset += index % plan_.sizes[d] * x.strides[d];
      place.furthest = std::max(place.furthest, offset);
      for (int64_t t = 0; t < tiling_.times; ++t)
        place.offsets[t * runs_ + run] = offset + (plan_.is_reversed ? tiling_.times - 1 - t : t) * x.time_stride;
    }
  }

  // Those of `times` steps, from the step `done` on.
  StridedRows rows(const Place& place, int64_t done, int64_t times) const {
    const LoopPlan::Operand& x = *place.operand;
    const int64_t size = size_of(x.type), step = length_ > 1 ? x.strides[0] : size;
    char* first = place.first + (plan_.is_reversed ? plan_.length - done - times : done) * x.time_stride;
    static constexpr int64_t kNoOffset = 0;
    if (runs_ == 1 && step == size && (times == 1 || (x.time_stride == length_ * size && !plan_.is_reversed)))
      return {first + place.furthest, place.end, &kNoOffset, 1, times * length_, size, size};
    // `gather` takes the last row for the furthest. With no room after any row, it reads none too far.
    const bool has_room = place.furthest + (times - 1) * x.time_stride + length_ * size + kSlack <= place.end - first;
    const int64_t* offsets = place.offsets.data() + (plan_.is_reversed ? (tiling_.times - times) * runs_ : 0);
    return {first, has_room ? place.end : first, offsets, times * runs_, length_, step, size};
  }

  // Lets the programs use the operand's own memory, if that is like a buffer.
  bool borrow(const Place& place, int64_t done, int64_t times) {
    const int value = place.operand->value;
    const StridedRows own = rows(place, done, times);
    const bool fits =
        place.operand->type == kTypeOf<T> && own.count == 1 && own.step == own.size && width_ % kGroup == 0;
    return buffers_[value] = fits ? reinterpret_cast<T*>(own.first + own.offsets[0]) : homes_[value], fits;
  }

  // Whether the value of that stack is not also an input, a state or another stack.
  bool has_own_buffer(const Place& x) const {
    const int value = x.operand->value;
    return std::cmp_greater_equal(value, inputs_.size()) && !std::ranges::count(programs_.next, value) &&
           std::ranges::count(plan_.stacks, value, &LoopPlan::Operand::value) == 1;
  }

  void load(const Place& place, int64_t done, int64_t times) {
    const LoopPlan::Operand& x = *place.operand;
    if (!x.data)
      return void(std::fill_n(buffers_[x.value], std::max(times * width_, kGroup), static_cast<T>(x.number)));
    char *to = reinterpret_cast<char*>(buffers_[x.value]), *raw = reinterpret_cast<char*>(spare_);
    target_.rows.gather(rows(place, done, times), x.type == kTypeOf<T> ? to : raw);
    if (x.type != kTypeOf<T>) convert<T>(target_, raw, x.type, to, kTypeOf<T>, times * width_);
  }

  void store(const Place& place, const T* from, int64_t done, int64_t times) {
    const Type type = place.operand->type;
    const char* entries = reinterpret_cast<const char*>(from);
    char* raw = reinterpret_cast<char*>(spare_);
    if (type != kTypeOf<T>) convert<T>(target_, entries, kTypeOf<T>, raw, type, times * width_);
    target_.rows.scatter(type == kTypeOf<T> ? entries : raw, rows(place, done, times));
  }

  void run(const Parts& parts, size_t first_interpreter, int64_t start, int64_t count, int64_t rows = 0) {
    for (size_t n = 0; n < parts.size(); ++n) {
      Source inputs[Program::kMostInputs];
      char* outputs[Program::kMostOutputs];
      for (size_t k = 0; const int value : parts[n].inputs)
        inputs[k++] = {reinterpret_cast<char*>(buffers_[value] + (is_number_[value] ? 0 : start)), !is_number_[value]};
      for (size_t k = 0; const int value : parts[n].outputs)
        outputs[k++] = reinterpret_cast<char*>(buffers_[value] + start);
      Interpreter<T>& interpreter = interpreters_[first_interpreter + n];
      rows ? interpreter.run_rows(inputs, outputs, count, rows) : interpreter.run(inputs, outputs, rounded_up(count));
    }
  }

  void scan() {
    const size_t states = programs_.next.size(), within = programs_.before.size();
    for (size_t k = 0; k < states && tiling_.times > 1; ++k) buffers_[programs_.next[k]] = buffers_[k] + width_;
    for (std::vector<double>& sums : sums_) std::ranges::fill(sums, 0);
    for (int64_t done = 0; done < plan_.length; done += tiling_.times) {
      const int64_t times = std::min(tiling_.times, plan_.length - done);
      for (const Place& x : inputs_) {
        if (x.operand->time_stride != 0 && !borrow(x, done, times)) load(x, done, times);
      }
      for (const Place& x : stacks_) {
        if (has_own_buffer(x)) borrow(x, done, times);
      }
      run(programs_.before, 0, 0, times * width_);
      // What a step writes beyond its row, later steps overwrite.
      if (programs_.within.size() == 1 && width_ <= Interpreter<T>::kLongestRow) {
        run(programs_.within, within, 0, width_, times);
      } else {
        for (int64_t t = 0; t < times; ++t) run(programs_.within, within, t * width_, width_);
      }
      run(programs_.after, within + programs_.within.size(), 0, times * width_);
      for (const Place& x : stacks_) {
        if (!has_own_buffer(x) || buffers_[x.operand->value] == homes_[x.operand->value])
          store(x, buffers_[x.operand->value], done, times);
      }
      for (size_t k = 0; k < sums_.size(); ++k) add(buffers_[plan_.sums[k].value], times, sums_[k].data());
      for (size_t k = 0; k < states; ++k) {
        tiling_.times > 1 ? void(std::copy_n(buffers_[k] + times * width_, width_, buffers_[k]))
                          : std::swap(buffers_[k], buffers_[programs_.next[k]]);
      }
    }
    for (size_t k = 0; k < sums_.size(); ++k) {
      T* rounded = spare_ + 2 * pitch_;
      std::copy_n(sums_[k].data(), width_, rounded), store(totals_[k], rounded, 0, 1);
    }
  }

  // Each lane adds its terms in the order of the steps, whatever the tile.
  void add(const T* terms, int64_t times, double* sums) const {
    for (int64_t t = 0; t < times; ++t, terms += width_) {
      if constexpr (sizeof(T) == 4) {
        if (width_ % kGroup == 0) {
          target_.sums.add_floats(terms, width_, sums, width_);
          continue;
        }
      }
      for (int64_t i = 0; i < width_; ++i) sums[i] += terms[i];
    }
  }

  void search() {
    const int64_t count = rounded_up(width_);
    run(programs_.before, 0, 0, count);
    T *a = spare_, *b = spare_ + pitch_;
    for (const auto& [bound, end] : {std::pair{0, a}, {1, b}})  // the lanes that fill a register have nothing to search
      std::fill(std::copy_n(buffers_[bound], width_, end), end + count, 0);
    const auto evaluate = [](void* context, int64_t begin, int64_t end) {
      auto& self = *static_cast<LoopWorker*>(context);
      self.run(self.programs_.within, self.programs_.before.size(), begin, end - begin);
    };
    target_.find_roots({buffers_[0], buffers_[programs_.next[0]], a, b, spare_ + 2 * pitch_, count, evaluate, this},
                       sizeof(T) == 8);
  }

  const LoopPlan& plan_;
  const LoopPrograms& programs_;
  const LoopTiling& tiling_;
  const Target& target_;
  const int64_t pitch_;
  std::vector<T> memory_;
  std::vector<std::vector<double>> sums_;
  std::vector<char> is_number_;
  std::unique_ptr<Interpreter<T>[]> interpreters_;
  std::vector<T*> buffers_, homes_;  // where each value is, and its own buffer
  T* spare_;
  std::vector<Place> inputs_, lasts_, stacks_, totals_;
  int64_t runs_, length_, width_;  // of this tile
};

template <class T> void run_in(const LoopPlan& plan) {
  const LoopTiling tiling(plan, sizeof(T));
  constexpr int64_t kRounds = 16, kGrain = 8192;  // of a typical search, and entries that outweigh waking a thread
  const int64_t entries = tiling.runs * tiling.length * (plan.finds_root ? kRounds : plan.length + 1);
  parallel_for(tiling.count, kGrain / entries, [&](int64_t begin, int64_t end) {
    LoopWorker<T> worker(plan, tiling, current_target());
    for (int64_t tile = begin; tile < end; ++tile) worker.run(tile);
  });
}

}  // namespace looping

bool takes_whole_steps(const LoopPlan& plan) {
  const auto is_dense = [](const LoopPlan::Operand& x) {
    return x.time_stride == 0 || x.strides[0] <= size_of(x.type);
  };
  return !plan.finds_root && plan.sizes[0] >= 1024 && std::ranges::all_of(plan.inputs, is_dense);
}

void run(const LoopPlan& plan) {
  plan.precision == kernels::kDouble ? looping::run_in<double>(plan) : looping::run_in<float>(plan);
}

}  // namespace gradops::backends::cpu
