#pragma once

#include <c10/util/SmallVector.h>

#include <memory>
#include <string_view>
#include <unordered_map>

namespace gradops::ops::pointwise {

// Meant to be thread_local, so that a call takes no lock. A parameter that changes at every step makes ever new graphs,
// so it starts again once its entries weigh too much.
template <class Key, class Value, class Hash = std::hash<Key>> class Cache {
 public:
  // `make` gives a std::shared_ptr<const Value>, whose weight() is about its size in bytes. `key_of` gives the key to
  // store, which may point into the value.
  template <class Make, class KeyOf> std::shared_ptr<const Value> find(const Key& key, Make make, KeyOf key_of) {
    if (const auto found = entries_.find(key); found != entries_.end()) return found->second;
    std::shared_ptr<const Value> value = make();
    if ((weight_ += value->weight()) > kMostWeight) entries_.clear(), weight_ = value->weight();
    return entries_[key_of(*value)] = value;
  }
  template <class Make> std::shared_ptr<const Value> find(const Key& key, Make make) {
    return find(key, make, [&](const Value&) { return key; });
  }

 private:
  static constexpr size_t kMostWeight = 16 << 20;
  std::unordered_map<Key, std::shared_ptr<const Value>, Hash> entries_;
  size_t weight_ = 0;
};

using Words = c10::SmallVector<uint64_t, 16>;

struct HashOfWords {
  size_t operator()(const Words& words) const {
    return std::hash<std::string_view>()({reinterpret_cast<const char*>(words.data()), words.size_in_bytes()});
  }
};

template <class Value> using CacheByWords = Cache<Words, Value, HashOfWords>;

}  // namespace gradops::ops::pointwise
