#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <vector>

namespace gradops::ops::inline core {

// A set of operands or outputs. A graph may have any number of them, and other ops need no allocation.
class BitMask {
 public:
  BitMask(uint64_t low = 0) : low_(low) {}

  bool operator[](size_t k) const { return k < 64 ? low_ >> k & 1 : k - 64 < high_.size() && high_[k - 64]; }
  uint64_t low() const { return low_; }
  // One past the highest bit that is set.
  size_t end() const { return high_.empty() ? std::bit_width(low_) : 64 + high_.size(); }

  void set(size_t k) {
    if (k < 64) return void(low_ |= uint64_t{1} << k);
    high_.resize(std::max(high_.size(), k - 63));
    high_[k - 64] = true;
  }

 private:
  uint64_t low_;
  std::vector<char> high_;
};

}  // namespace gradops::ops::inline core
