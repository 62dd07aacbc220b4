// The outer loop. Kernels take contiguous data of their own type. Anything else passes through buffers that stay in
// the L1 cache, so every element meets the same instructions, whatever its position, stride or thread.
#include "backends/cpu/run.h"

#include <ATen/Parallel.h>
#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <algorithm>
#include <cstring>

#include "backends/cpu/gather.h"
#include "backends/cpu/targets.h"

namespace gradops::backends::cpu {
namespace {

constexpr int64_t kBlockBytes = 4096;  // the five of a binary op leave room in a 32 KiB cache
constexpr int64_t kLongRow = 128;      // from here a call for each row is cheaper than copying rows together
constexpr int64_t kGrain = 16384;      // some microseconds of work: what waking a thread costs

template <class Visit> void with_cpu_element(Type type, Visit visit) {
  with_element<c10::Half, c10::BFloat16>(type, visit);
}

// A position in a plan's dimensions, and its offset in one input.
class Cursor {
 public:
  Cursor(const PointwisePlan& plan, const Input& input, int64_t position) : plan_(plan), input_(input) {
    for (int d = 0; d < plan.dims; ++d) {
      index_[d] = position % plan.sizes[d];
      position /= plan.sizes[d];
      offset_ += index_[d] * input.strides[d];
    }
  }

  const char* data() const { return input_.data + offset_; }
  int64_t left_in_row() const { return plan_.sizes[0] - index_[0]; }
  // How many whole rows start here, one stride apart.
  int64_t rows_ahead() const { return index_[0] == 0 && plan_.dims > 1 ? plan_.sizes[1] - index_[1] : 0; }

  void skip_rows(int64_t count) {
    index_[1] += count - 1;
    offset_ += (count - 1) * input_.strides[1];
    next_row();
  }

  void next_row() {
    for (int d = 0; d + 1 < plan_.dims; ++d) {
      offset_ += input_.strides[d + 1] - index_[d] * input_.strides[d];
      index_[d] = 0;
      if (++index_[d + 1] < plan_.sizes[d + 1]) return;
    }
  }

 private:
  const PointwisePlan& plan_;
  const Input& input_;
  int64_t index_[pointwise::kMostDims], offset_ = 0;
};

// One thread's share of a plan, computed in T.
template <class T> class Worker {
 public:
  Worker(const PointwisePlan& plan, const Target& target, Kernel kernel)
      : plan_(plan), target_(target), kernel_(kernel) {}

  void run(int64_t position, int64_t end) {
    bool direct = plan_.output_type == kTypeOf<T>, strided = false;
    for (int k = 0; k < plan_.input_count; ++k) {
      const Input& input = plan_.inputs[k];
      direct &= input.constant || (input.type == kTypeOf<T> && (input.dense || input.strides[0] <= kSize));
      strided |= !input.constant && !input.dense;
    }
    direct &= !plan_.scatters || plan_.inputs[0].strides[0] == kSize;
    const int64_t row = strided && plan_.sizes[0] >= kLongRow ? plan_.sizes[0] : 0;
    const bool tiled =
        row && plan_.dims > 1 && std::any_of(plan_.inputs, plan_.inputs + plan_.input_count, is_transposed);
    while (position < end) {
      if (tiled && position % row == 0 && position + kTileRows * row <= end &&
          position / row % plan_.sizes[1] + kTileRows <= plan_.sizes[1]) {
        run_tiles(position);
        position += kTileRows * row;
        continue;
      }
      int64_t count = row ? std::min(end - position, row - position % row) : end - position;
      if (!direct || (strided && !row)) count = std::min(count, kBlock);
      if (count > kGroup) count -= count % kGroup;
      run_block(position, count, row != 0);
      position += count;
    }
  }

 private:
  static constexpr int64_t kSize = sizeof(T), kBlock = kBlockBytes / kSize;
  static constexpr int64_t kTileRows = 64 / kSize, kTileColumns = 128;  // a cache line from each column

  static bool is_transposed(const Input& input) {
    return !input.constant && input.strides[1] == size_of(input.type) &&
           input.strides[0] >= kTileRows * input.strides[1];
  }

  // kTileRows whole rows. Row by row, a transposed input would use one element of each cache line that it fetches.
  void run_tiles(int64_t position) {
    alignas(64) T tiles[rules::kMostInputs][kTileRows][kTileColumns];
    const int64_t row = plan_.sizes[0];
    for (int64_t column = 0, count; column < row; column += count) {
      count = std::min(row - column, kTileColumns);
      if (count > kGroup) count -= count % kGroup;
      bool in_tile[rules::kMostInputs] = {};
      for (int k = 0; k < plan_.input_count; ++k) {
        in_tile[k] = count >= kGroup && is_transposed(plan_.inputs[k]);
        if (in_tile[k]) fill_tile(plan_.inputs[k], position + column, count, tiles[k]);
      }
      for (int64_t r = 0; r < kTileRows; ++r) {
        const T* ready[rules::kMostInputs];
        for (int k = 0; k < rules::kMostInputs; ++k) ready[k] = in_tile[k] ? tiles[k][r] : nullptr;
        run_block(position + r * row + column, count, true, ready);
      }
    }
  }

  void fill_tile(const Input& input, int64_t position, int64_t count, T (*tile)[kTileColumns]) const {
    with_cpu_element(input.type, [&]<class Element>(Element*) {
      const char* from = Cursor(plan_, input, position).data();
      for (int64_t column = 0, step = input.strides[0]; column < count; ++column, from += step) {
#pragma GCC unroll 16
        for (int64_t r = 0; r < kTileRows; ++r)
          tile[r][column] = static_cast<T>(reinterpret_cast<const Element*>(from)[r]);
      }
    });
  }

  // `count` is a multiple of kGroup, or less than one group. `ready` may hold inputs that have been read already.
  void run_block(int64_t position, int64_t count, bool within_row, const T* const* ready = nullptr) {
    Span span{std::max(count, kGroup), {}, {}, {}, plan_.parameters};
    for (int k = 0; k < plan_.input_count; ++k) {
      const Input& input = plan_.inputs[k];
      span.advances[k] = !input.constant && !(within_row && input.strides[0] == 0);
      span.inputs[k] = ready && ready[k]  ? ready[k]
                       : span.advances[k] ? read(input, position, count, within_row, inputs_[k])
                                          : repeat(input, position, inputs_[k]);
    }
    const Input& first = plan_.inputs[0];
    const bool scatters = plan_.scatters && !(within_row && first.strides[0] == size_of(first.type));
    const bool direct = plan_.output_type == kTypeOf<T> && count >= kGroup && !scatters;
    const int64_t offset =
        plan_.scatters ? Cursor(plan_, first, position).data() - first.data : position * size_of(plan_.output_type);
    for (int k = 0; k < plan_.output_count; ++k) {
      span.outputs[k] = direct ? static_cast<void*>(plan_.outputs[k] + offset) : outputs_[k];
    }
    kernel_(span);
    if (scatters) return scatter(outputs_[0], position, count);
    for (int k = 0; k < plan_.output_count && !direct; ++k) write(outputs_[k], plan_.outputs[k] + offset, count);
  }

  const void* repeat(const Input& input, int64_t position, T* buffer) const {
    buffer[0] = pointwise::number_of<T>(input);
    if (input.data) gather(input, position, 1, buffer);
    std::fill(buffer + 1, buffer + kGroup, buffer[0]);
    return buffer;
  }

  const void* read(const Input& input, int64_t position, int64_t count, bool within_row, T* buffer) const {
    if (count >= kGroup && (input.dense || (within_row && input.strides[0] == size_of(input.type)))) {
      const char* from =
          input.dense ? input.data + position * size_of(input.type) : Cursor(plan_, input, position).data();
      if (input.type == kTypeOf<T>) return from;
      if (const HalfConversions* half = conversions(input.type)) {
        half->widen(reinterpret_cast<const uint16_t*>(from), reinterpret_cast<float*>(buffer), count);
        return buffer;
      }
    }
    gather(input, position, count, buffer);
    // Padding with a real element keeps the kernel off its slow paths.
    if (count < kGroup) std::fill(buffer + count, buffer + kGroup, buffer[0]);
    return buffer;
  }

  // Calls visit(element, its place in the buffer) for `count` elements of an input.
  template <class Visit>
  void for_each_element(const Input& input, int64_t position, int64_t count, T* buffer, Visit visit) const {
    with_cpu_element(input.type, [&]<class Element>(Element*) {
      const int64_t step = input.strides[0] / static_cast<int64_t>(sizeof(Element));
      T* place = buffer;
      for (Cursor cursor(plan_, input, position); count > 0; cursor.next_row()) {
        auto* row = reinterpret_cast<Element*>(const_cast<char*>(cursor.data()));
        const int64_t length = std::min(count, cursor.left_in_row());
#pragma GCC unroll 4
        for (int64_t i = 0; i < length; ++i) visit(row[i * step], place[i]);
        place += length;
        count -= length;
      }
    });
  }

  void gather(const Input& input, int64_t position, int64_t count, T* buffer) const {
    if (input.type != kTypeOf<T>) return convert(input, position, count, buffer);
    for (Cursor cursor(plan_, input, position); count > 0;) {
      const int64_t length = std::min(count, cursor.left_in_row());
      const int64_t rows = std::max<int64_t>(std::min(cursor.rows_ahead(), count / length), 1);
      const int64_t row_step = rows > 1 ? input.strides[1] / kSize : 0;
      ShortRows<T>{reinterpret_cast<const T*>(cursor.data()), input.strides[0] / kSize, row_step, length, rows}.copy_to(
          buffer);
      buffer += rows * length;
      count -= rows * length;
      rows > 1 ? cursor.skip_rows(rows) : cursor.next_row();
    }
  }

  void convert(const Input& input, int64_t position, int64_t count, T* buffer) const {
    for_each_element(input, position, count, buffer, [](auto& from, T& to) { to = static_cast<T>(from); });
  }

  void scatter(T* buffer, int64_t position, int64_t count) const {
    for_each_element(plan_.inputs[0], position, count, buffer,
                     []<class Element>(Element& to, T from) { to = static_cast<Element>(from); });
  }

  void write(const T* buffer, char* to, int64_t count) const {
    if (const HalfConversions* half = conversions(plan_.output_type)) {
      uint16_t tail[kGroup];
      half->narrow(reinterpret_cast<const float*>(buffer), count < kGroup ? tail : reinterpret_cast<uint16_t*>(to),
                   std::max(count, kGroup));
      if (count < kGroup) std::memcpy(to, tail, count * sizeof(uint16_t));
      return;
    }
    with_cpu_element(plan_.output_type, [&]<class Element>(Element*) {
      for (int64_t i = 0; i < count; ++i) reinterpret_cast<Element*>(to)[i] = static_cast<Element>(buffer[i]);
    });
  }

  const HalfConversions* conversions(Type type) const {
    if (!std::is_same_v<T, float>) return nullptr;
    return type == Type::kFloat16 ? &target_.float16 : type == Type::kBFloat16 ? &target_.bfloat16 : nullptr;
  }

  const PointwisePlan& plan_;
  const Target& target_;
  const Kernel kernel_;
  alignas(64) T inputs_[rules::kMostInputs][kBlock], outputs_[rules::kMostOutputs][kBlock];
};

template <class T> void run_in(const PointwisePlan& plan, const Target& target, Kernel kernel) {
  at::parallel_for(0, (plan.count + kGroup - 1) / kGroup, kGrain / kGroup, [&](int64_t begin, int64_t end) {
    Worker<T>(plan, target, kernel).run(begin * kGroup, std::min(end * kGroup, plan.count));
  });
}

}  // namespace

void run(const PointwisePlan& plan) {
  const Target& target = current_target();
  if (target.substitute) return target.substitute->run_pointwise(plan);
  const kernels::Precision precision = kernels::precision_of(plan.output_type);
  const Kernel kernel = target.families[plan.kernel.family][plan.kernel.rule].at[precision][plan.kernel.pass];
  if (precision == kernels::kSingle) return run_in<float>(plan, target, kernel);
  if (precision == kernels::kDouble) return run_in<double>(plan, target, kernel);
  run_in<int64_t>(plan, target, kernel);
}

void run(const MatrixPlan& plan) {
  const Target& target = current_target();
  if (target.substitute) return target.substitute->run_matrices(plan);
  const int64_t entries = plan.size() * plan.size() + 1;
  at::parallel_for(0, plan.count, kGrain / entries + kGroup,
                   [&](int64_t begin, int64_t end) { target.run_matrices(plan, begin, end); });
}

void run(const RowPlan& plan) {
  const Target& target = current_target();
  if (target.substitute) return target.substitute->run_rows(plan);
  constexpr int64_t kLanes = 16;  // the most that a register has
  const bool along = plan.length > kShortRow && (plan.operands[rows::kFirstRow].step == 1 || plan.rows() < kLanes / 2);
  const int64_t together = along ? 1 : kLanes, groups = (plan.rows() + together - 1) / together;
  RowSchedule schedule{along, nullptr};
  // With under four groups a thread, some threads would stand idle for long.
  if (plan.length >= 4 * kSegment && groups < 4 * at::get_num_threads()) {
    schedule.share = [](int64_t count, void* context, void (*task)(void*, int64_t)) {
      at::parallel_for(0, count, 1, [&](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; ++i) task(context, i);
      });
    };
    return target.run_rows(plan, schedule, 0, plan.rows());
  }
  at::parallel_for(0, groups, kGrain / (together * plan.length + 1) + 1, [&](int64_t begin, int64_t end) {
    target.run_rows(plan, schedule, begin * together, std::min(end * together, plan.rows()));
  });
}

}  // namespace gradops::backends::cpu
