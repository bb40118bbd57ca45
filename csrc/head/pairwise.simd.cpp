// The ops with a [rows, classes] result: squared distance, and membership (eq 5) if the head has radii.
#include "tiles.h"

namespace rck::RCK_ISA {
namespace {

template <class T>
void forward(const Head& head, bool clip, T* out) {
  Tiles<T> tiles(head);
  tiles.forward(false, [&](const Tile<T>& tile) {
    tiles.distances(tile, [&](Index k, T* line) {
      for (Index i = 0; tiles.radii && i < tile.rows; i += kLanes<T>) {
        const Vec<T> membership = 1 - load(line + i) * tiles.slopes[k];
        store(line + i, clip ? relu(membership) : membership);
      }
    });
    unpack_transposed(tile.lines, tile.rows, tiles.classes, out + tile.first * tiles.classes, tiles.classes);
  });
}

template <class T>
void backward(const Head& head, bool clip, const T* grad, const HeadGradients& out) {
  Tiles<T> tiles(head);
  const Index classes = tiles.classes;
  tiles.backward(out, {}, [&](const Tile<T>& tile, T* row_sums) {
    if (tiles.radii) tiles.distances(tile);
    alignas(64) T real[kLine];
    for (Index i = 0; i < kLine; ++i) real[i] = i < tile.rows;
    for (Index k = 0; k < classes; ++k) {
      if (k % kLine == 0) {
        pack_transposed(grad + tile.first * classes + k, classes, tile.rows, min_index(kLine, classes - k), tile.scratch);
      }
      T* const line = tile.lines + k * kLine;
      Vec<T> sum{}, moment{};
      for (Index i = 0; i < tile.rows; i += kLanes<T>) {
        Vec<T> gradient = load(real + i) > 0 ? load(tile.scratch + k % kLine * kLine + i) : Vec<T>{};
        if (tiles.radii) {
          const Vec<T> distance = load(line + i);
          if (clip) gradient = 1 - distance * tiles.slopes[k] <= 0 ? Vec<T>{} : gradient;
          moment += gradient * distance;
          gradient *= -tiles.slopes[k];
        }
        store(line + i, gradient);
        store(row_sums + i, load(row_sums + i) + gradient);
        sum += gradient;
      }
      tile.class_sums[k] = sum_lanes<T>(sum);
      tile.class_sums[classes + k] = sum_lanes<T>(moment);
    }
  });
}

}  // namespace

void pairwise(const Head& head, bool relu, void* out) {
  head.is_double ? forward(head, relu, static_cast<double*>(out)) : forward(head, relu, static_cast<float*>(out));
}

void pairwise_backward(const Head& head, bool relu, const void* grad, const HeadGradients& out) {
  head.is_double ? backward(head, relu, static_cast<const double*>(grad), out)
            : backward(head, relu, static_cast<const float*>(grad), out);
}

}  // namespace rck::RCK_ISA
