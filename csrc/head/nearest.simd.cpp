// The nearest prototype of each row, without the [rows, classes] distances. As in `torch.min`, a NaN is the minimum.
#include <cmath>

#include "distance.h"
#include "tiles.h"

namespace rck::RCK_ISA {
namespace {

constexpr Index kClassBlock = 8 * kBlockRows;  // whose distances stay in the first cache
constexpr Index kMaxDirectRows = 3;            // for which copying the prototypes would cost more than it saves

template <class T>
void search_directly(const Head& head, T* distances, Index* indices) {
  const T *const z = static_cast<const T*>(head.z), *const prototypes = static_cast<const T*>(head.prototypes);
  for (Index k = 0; k < head.classes; ++k) {
    for (Index row = 0; row < head.rows; ++row) {
      const T distance = compute_distance(z + row * head.width, prototypes + k * head.width, head.width);
      if (k == 0 || (!(distance >= distances[row]) && !std::isnan(distances[row]))) distances[row] = distance, indices[row] = k;
    }
  }
}

template <class T>
void search_tiles(const Head& head, T* distances, Index* indices) {
  constexpr int W = kLanes<T>;
  Tiles<T> tiles(head);
  const Index width = tiles.width;
  tiles.for_each_packed_tile([&](Index first, Index row_count, const T* packed) {
    alignas(64) T products[kClassBlock * kLine], best[kLine];
    alignas(64) Int<T> best_index[kLine] = {};
    for (T& score : best) score = INFINITY;
    for (Index start = 0; start < tiles.classes; start += kClassBlock) {
      const Index count = min_index(kClassBlock, tiles.classes - start);
      multiply<T>({tiles.prototypes + start * width, width, 1}, packed, products, count, width, row_count, false);
      for (Index i = 0; i < row_count; i += W) {
        Vec<T> minimum = load(best + i);
        Vec<Int<T>> index = load(best_index + i);
        for (Index k = 0; k < count; ++k) {
          // A row's own norm is the same for every class.
          Vec<T> score = tiles.get_norm(start + k) - 2 * load(products + k * kLine + i);
          score = score == score ? score : splat(T(-INFINITY));
          index = score < minimum ? splat(Int<T>(start + k)) : index;
          minimum = score < minimum ? score : minimum;
        }
        store(best + i, minimum);
        store(best_index + i, index);
      }
    }
    for (Index row = first; row < first + row_count; ++row) {
      indices[row] = best_index[row - first];
      const T* const prototype = static_cast<const T*>(head.prototypes) + indices[row] * width;
      distances[row] = compute_distance(tiles.z + row * width, prototype, width);
    }
  });
}

template <class T>
void search(const Head& head, void* distances, Index* indices) {
  (head.rows <= kMaxDirectRows ? search_directly<T> : search_tiles<T>)(head, static_cast<T*>(distances), indices);
}

}  // namespace

void nearest_prototype(const Head& head, void* distances, Index* indices) {
  (head.is_double ? search<double> : search<float>)(head, distances, indices);
}

}  // namespace rck::RCK_ISA
