// Searches for the roots of a tile. Compiled once for each instruction set.
#include <bit>

#include "backends/cpu/kernels.h"
#include "kernels/loops/root_search.h"

namespace gradops::backends::cpu::GRADOPS_TARGET {
namespace {

template <class T> struct Lanes {
  using V = math::Number<T, 2>;

  void evaluate() const {
    for (uint64_t left = searching; left;) {
      const int first = std::countr_zero(left), count = std::countr_one(left >> first);
      tile.evaluate(tile.context, first * kGroup, (first + count) * kGroup);
      left &= left + (uint64_t{1} << first);
    }
  }

  template <class Visit> GRADOPS_INLINE bool update(Visit visit) { return visit_groups(all, visit); }
  template <class Visit> GRADOPS_INLINE bool narrow(Visit visit) {
    return (searching = visit_groups(searching, visit));
  }

  // Returns those that go on.
  template <class Visit> GRADOPS_INLINE uint64_t visit_groups(uint64_t groups, Visit visit) const {
    T *x = static_cast<T*>(tile.x), *a = static_cast<T*>(tile.a), *b = static_cast<T*>(tile.b),
      *fa = static_cast<T*>(tile.room), *fb = fa + tile.count;
    const T* fx = static_cast<const T*>(tile.fx);
    uint64_t going_on = 0;
    for (; groups; groups &= groups - 1) {
      const int group = std::countr_zero(groups);
      for (int64_t i = group * kGroup; i < (group + 1) * kGroup; i += V::lanes) {
        kernels::loops::Search<V> search{V::load(x + i), V::load(a + i), V::load(fa + i), V::load(b + i),
                                         V::load(fb + i)};
        going_on |= uint64_t{visit(search, V::load(fx + i))} << group;
        search.x.store(x + i), search.a.store(a + i), search.fa.store(fa + i), search.b.store(b + i),
            search.fb.store(fb + i);
      }
    }
    return going_on;
  }

  const RootTile tile;
  const uint64_t all = (uint64_t{1} << tile.count / kGroup) - 1;  // a bit for each group of lanes
  uint64_t searching = all;
};

template <class T> void find_roots_in(const RootTile& tile) {
  Lanes<T> lanes{tile};
  kernels::loops::find_roots(lanes);
}

}  // namespace

void find_roots(const RootTile& tile, bool is_double) {
  is_double ? find_roots_in<double>(tile) : find_roots_in<float>(tile);
}

}  // namespace gradops::backends::cpu::GRADOPS_TARGET
