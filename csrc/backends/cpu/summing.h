// Runs an elementwise plan whose outputs are summed over some dimensions.
//
// The tiles that add to the same sums are a group. Its tiles are added element by element, in double, and only then
// folded. A plan with few groups cuts each into segments that threads can share. None of this depends on the threads.
#pragma once

#include <vector>

#include "backends/cpu/worker.h"

namespace gradops::backends::cpu {

template <class T> class Summing {
 public:
  Summing(const PointwisePlan& plan, const Tiling& tiling, const Target& target)
      : plan_(plan), tiling_(tiling), target_(target) {
    for (int d = 0; d < plan.dims; ++d) (is_summed(d) ? tiles_ : groups_) *= tiling.counts[d];
    for (int d = 0; d <= tiling.last; ++d) width_ *= is_summed(d) ? 1 : tiling.extents[d];
    segments_ = std::max<int64_t>(std::min(kEnoughTasks / groups_, tiles_ / kLeastTiles), 1);
    if (segments_ > 1) partial_sums_.resize(plan.output_count * tasks() * width_);
  }

  int64_t tasks() const { return groups_ * segments_; }
  int64_t tiles_per_task() const { return tiles_ / segments_; }

  void run(int64_t begin, int64_t end) {
    Worker<T> worker(plan_, tiling_, target_);
    Totals* totals = thread_totals();
    if (tiles_ == 1 && plan_.summed_dims == 1) return run_whole_rows(worker, totals[0].sums, begin, end);
    for (int64_t task = begin; task < end; ++task) {
      const int64_t group = task / segments_, segment = task % segments_;
      const int64_t first = segment * tiles_ / segments_, last = (segment + 1) * tiles_ / segments_;
      const Tile whole = tile(group, 0), box = box_of_totals(whole);
      for (int k = 0; k < plan_.output_count; ++k) {
        if (worker.is_summed(k)) totals[k].clear(box.size);
      }
      for (int64_t index = first; index < last; ++index) {
        const Tile next = index == 0 ? whole : tile(group, index);
        worker.run(next);
        for (int k = 0; k < plan_.output_count; ++k) {
          if (worker.is_summed(k)) add(worker.terms(k), next.size, totals[k], box.size);
        }
      }
      for (int k = 0; k < plan_.output_count; ++k) {
        if (!worker.is_summed(k)) continue;
        const int64_t count = fold(totals[k], box);
        if (segments_ == 1) {
          store(totals[k].sums, count, k, whole);
        } else {
          std::copy_n(totals[k].sums, count, partial_sums(k, task));
        }
      }
    }
  }

  void finish() {
    for (int k = 0; k < plan_.output_count && segments_ > 1; ++k) {
      for (int64_t group = 0; group < groups_ && plan_.summed_outputs >> k & 1; ++group) {
        const Tile whole = tile(group, 0);
        double* sums = partial_sums(k, group * segments_);
        target_.sums.fold(sums, 1, segments_, width_);
        store(sums, is_summed(tiling_.last) ? width_ : width_ / tiling_.extents[tiling_.last] * whole.layers, k, whole);
      }
    }
  }

 private:
  // With 32 tiles a segment, the partial sums take at most a sixteenth of an input's memory.
  static constexpr int64_t kEnoughTasks = 64, kLeastTiles = 32, kCapacity = kBufferBytes / sizeof(T);
  static constexpr bool kIsDouble = std::is_same_v<T, double>;

  struct alignas(64) Totals {
    double sums[kCapacity], errors[kIsDouble ? kCapacity : 1];

    void clear(int64_t count) {
      const int64_t padded = (count + kGroup - 1) / kGroup * kGroup;
      std::fill_n(sums, padded, 0);
      if constexpr (kIsDouble) std::fill_n(errors, padded, 0);
    }
  };

  static Totals* thread_totals() {
    thread_local const auto totals = std::make_unique_for_overwrite<Totals[]>(Program::kMostOutputs);
    return totals.get();
  }

  bool is_summed(int dim) const { return plan_.summed_dims >> dim & 1; }
  Tile tile(int64_t group, int64_t index) const { return tiling_.tile(group, index, plan_.summed_dims); }
  double* partial_sums(int output, int64_t task) { return partial_sums_.data() + (output * tasks() + task) * width_; }

  // The usual case of a scale for each row. A tile has all the terms of its sums.
  void run_whole_rows(Worker<T>& worker, double* sums, int64_t begin, int64_t end) const {
    for (int64_t index = begin; index < end; ++index) {
      const Tile whole = tiling_.tile(index);
      worker.run(whole);
      for (int k = 0; k < plan_.output_count; ++k) {
        if (!worker.is_summed(k)) continue;
        std::get<kIsDouble>(target_.sums.sum_rows)(worker.terms(k), sums, whole.rows, whole.length);
        store(sums, whole.rows, k, whole);
      }
    }
  }

  // The shape of a group's totals: that of its first tile, with fewer layers if some can share their totals.
  Tile box_of_totals(Tile box) const {
    if (!kIsDouble && is_summed(tiling_.last) && box.layers % kLayersTogether == 0) {
      box.layers /= kLayersTogether, box.size /= kLayersTogether;
    }
    return box;
  }

  void add(const T* terms, int64_t count, Totals& totals, int64_t period) const {
    if constexpr (kIsDouble) {
      target_.sums.add_doubles(terms, totals.sums, totals.errors, count);
    } else {
      target_.sums.add_floats(terms, count, totals.sums, period);
    }
  }

  // Returns how many sums are left.
  int64_t fold(Totals& totals, const Tile& box) const {
    for (int64_t i = 0; kIsDouble && i < box.size; ++i) totals.sums[i] += totals.errors[i];
    int64_t outer = 1;
    for (int d = tiling_.last; d >= 0; --d) {
      const int64_t extent = d == tiling_.last ? box.layers : tiling_.extents[d];
      if (is_summed(d)) {
        const int64_t inner = std::accumulate(tiling_.extents, tiling_.extents + d, int64_t{1}, std::multiplies());
        target_.sums.fold(totals.sums, outer, extent, inner);
      } else {
        outer *= extent;
      }
    }
    return outer;
  }

  void store(const double* sums, int64_t count, int output, const Tile& whole) const {
    char* to = plan_.outputs[output];
    for (int64_t d = 0, step = size_of(plan_.output_types[output]); d < plan_.dims; ++d) {
      if (is_summed(d)) continue;
      to += whole.starts[d] * step;
      step *= plan_.sizes[d];
    }
    convert<double>(target_, reinterpret_cast<const char*>(sums), Type::kFloat64, to, plan_.output_types[output],
                    count);
  }

  const PointwisePlan& plan_;
  const Tiling& tiling_;
  const Target& target_;
  int64_t groups_ = 1, tiles_ = 1, segments_, width_ = 1;  // tiles_ and width_: the tiles and the sums of a group
  std::vector<double> partial_sums_;
};

}  // namespace gradops::backends::cpu
