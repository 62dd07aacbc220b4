// Moves one tensor's part of a tile between its memory and the contiguous form that kernels take.
#pragma once

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include "backends/cpu/targets.h"
#include "backends/cpu/tiling.h"

namespace gradops::backends::cpu {

constexpr int64_t kTileBytes = 4096;  // the five buffers of a binary op leave room in a 32 KiB cache
// A plan that sums has tiles of twice the size. More work surrounds each, and it seldom fills more than one buffer.
constexpr int64_t kBufferBytes = 2 * kTileBytes;
constexpr int64_t kMostInBuffer = kBufferBytes / sizeof(float);

// Converts contiguous elements. One of the two types is T.
template <class T>
void convert(const Target& target, const char* from, Type from_type, char* to, Type to_type, int64_t count) {
  const bool widens = to_type == kTypeOf<T>;
  const Type other = widens ? from_type : to_type;
  int64_t done = 0;
  if (std::is_same_v<T, float> && kernels::is_half(other)) {
    const HalfConversions& half = other == Type::kFloat16 ? target.float16 : target.bfloat16;
    done = count - count % kGroup;
    widens ? half.widen(reinterpret_cast<const uint16_t*>(from), reinterpret_cast<float*>(to), done)
           : half.narrow(reinterpret_cast<const float*>(from), reinterpret_cast<uint16_t*>(to), done);
  }
  with_element<c10::Half, c10::BFloat16>(other, [&]<class E>(E*) {
    if (widens) {
#pragma omp simd
      for (int64_t i = done; i < count; ++i)
        reinterpret_cast<T*>(to)[i] = static_cast<T>(reinterpret_cast<const E*>(from)[i]);
    } else {
#pragma omp simd
      for (int64_t i = done; i < count; ++i)
        reinterpret_cast<E*>(to)[i] = static_cast<E>(reinterpret_cast<const T*>(from)[i]);
    }
  });
}

// The kernel computes in T, and takes elements of the type `native`.
template <class T> class Operand {
 public:
  void describe(const Tiling& tiling, const char* data, Type type, const int64_t* strides, Type native) {
    tiling_ = &tiling, data_ = const_cast<char*>(data), type_ = type, strides_ = strides, native_ = native;
    buffered_ = nullptr;
    has_offsets_ = false;
    is_contiguous_ = is_constant_ = true;
    for (int64_t d = 0, step = size_of(type); d <= tiling.last; step *= tiling.extents[d++]) {
      // A tile that is cut in dimension 0 too has shorter rows at the edge.
      is_contiguous_ &= strides[d] == step && (d != 1 || tiling.counts[0] == 1);
      is_constant_ &= strides[d] == 0;
    }
  }

  bool is_constant() const { return is_constant_; }

  const char* repeat(T number) {
    std::fill_n(reinterpret_cast<T*>(buffer_), kGroup, number);
    return buffer_;
  }

  // Whether a kernel can take its rows without their being copied.
  bool has_plain_rows() const {
    return !is_contiguous_ && !is_constant_ && type_ == kTypeOf<T> && (strides_[0] == sizeof(T) || strides_[0] == 0);
  }

  // For a tile of two dimensions. A row that repeats one number is kRowUnit copies of it.
  Source read_rows(const Tile& tile, const Target& target) {
    if (strides_[0] != 0) return {locate(tile), true, strides_[1] - tile.length * strides_[0]};
    if (!has_offsets_) find_offsets();
    target.rows.gather({locate(tile), end_, offsets_, tile.layers, kRowUnit, 0, sizeof(T)}, buffer_);
    buffered_ = nullptr;
    return {buffer_, false, kRowUnit * sizeof(T)};
  }

  // A constant gives kGroup copies of one T.
  const char* read(const Tile& tile, const Target& target) {
    const char* from = locate(tile);
    if (is_contiguous_ && !is_constant_ && type_ == native_) return from;
    if (from == buffered_ && tile.size <= buffered_size_ && tile.length == buffered_length_) return buffer_;  // a bias
    buffered_ = from, buffered_size_ = tile.size, buffered_length_ = tile.length;
    if (is_constant_) {
      T number;
      convert<T>(target, from, type_, reinterpret_cast<char*>(&number), kTypeOf<T>, 1);
      return repeat(number);
    }
    if (type_ == native_) {
      target.rows.gather(rows(tile), buffer_);
    } else {
      alignas(64) char gathered[8 * kMostInBuffer + kSlack];
      if (!is_contiguous_) target.rows.gather(rows(tile), gathered);
      convert<T>(target, is_contiguous_ ? from : gathered, type_, buffer_, native_, tile.size);
    }
    return buffer_;
  }

  char* buffer() { return buffer_; }

  // Where the kernel is to write. `write` follows.
  char* destination(const Tile& tile) { return is_contiguous_ && type_ == native_ ? locate(tile) : buffer_; }

  void write(const Tile& tile, const Target& target) {
    alignas(64) char converted[8 * kMostInBuffer];
    if (type_ != native_)
      convert<T>(target, buffer_, native_, is_contiguous_ ? locate(tile) : converted, type_, tile.size);
    if (!is_contiguous_) target.rows.scatter(type_ == native_ ? buffer_ : converted, rows(tile));
  }

 private:
  char* locate(const Tile& tile) const {
    char* first = data_;
    for (int d = 0; d < tiling_->plan.dims; ++d) first += tile.starts[d] * strides_[d];
    return first;
  }

  StridedRows rows(const Tile& tile) {
    if (!has_offsets_) find_offsets();
    return {locate(tile), end_, offsets_, tile.rows, tile.length, strides_[0], size_of(type_)};
  }

  // All tiles have their rows at the same offsets.
  void find_offsets() {
    int64_t known = tiling_->last > 0 ? tiling_->extents[1] : 1;
    for (int64_t r = 0, stride = known > 1 ? strides_[1] : 0; r < known; ++r) offsets_[r] = r * stride;
    for (int d = 2; d <= tiling_->last; known *= tiling_->extents[d++]) {
      for (int64_t layer = 1, layers = tiling_->extents[d], stride = strides_[d]; layer < layers; ++layer) {
        for (int64_t r = 0; r < known; ++r) offsets_[layer * known + r] = offsets_[r] + layer * stride;
      }
    }
    end_ = data_ + size_of(type_);
    for (int d = 0; d < tiling_->plan.dims; ++d) end_ += (tiling_->plan.sizes[d] - 1) * strides_[d];
    has_offsets_ = true;
  }

  const Tiling* tiling_;
  char* data_;
  const int64_t* strides_;
  Type type_, native_;
  bool is_contiguous_, is_constant_, has_offsets_;  // the first two within a tile
  const char *buffered_, *end_;
  int64_t buffered_size_, buffered_length_;
  alignas(64) char buffer_[kBufferBytes + kSlack];
  int64_t offsets_[kMostInBuffer / 2];  // a row has two elements or more
};

}  // namespace gradops::backends::cpu
