// Searches for the roots of a tile. Compiled once for each instruction set.
#include "backends/cpu/kernels.h"
#include "kernels/loops/root_search.h"

namespace gradops::backends::cpu::GRADOPS_TARGET {
namespace {

template <class T> struct Lanes {
  using V = math::Number<T, 1>;

  void evaluate() const { tile.evaluate(tile.context, begin, end); }

  template <class Visit> GRADOPS_INLINE bool update(Visit visit) {
    T *x = static_cast<T*>(tile.x), *a = static_cast<T*>(tile.a), *b = static_cast<T*>(tile.b),
      *fa = static_cast<T*>(tile.room), *fb = fa + tile.count;
    const T* fx = static_cast<const T*>(tile.fx);
    bool goes_on = false;
    for (int64_t i = begin; i < end; i += V::lanes) {
      kernels::loops::Search<V> search{V::load(x + i), V::load(a + i), V::load(fa + i), V::load(b + i),
                                       V::load(fb + i)};
      goes_on |= visit(search, V::load(fx + i));
      search.x.store(x + i), search.a.store(a + i), search.fa.store(fa + i), search.b.store(b + i),
          search.fb.store(fb + i);
    }
    return goes_on;
  }

  const RootTile tile;
  int64_t begin = 0, end = tile.count;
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
