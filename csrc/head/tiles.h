// The three matrix products that every op shares, over tiles of kLine rows of z.
//
// A tile's distances are a panel with a line for each class, so each lane follows one row: sums over classes need no
// shuffle, and no lane is wasted however few the classes are. The shape alone decides how work is cut and in which
// order it is summed, so the result is the same on any number of threads.
#pragma once

#include "center.h"
#include "panel.h"
#include "parallel.h"
#include "workspace.h"

namespace rck::RCK_ISA {
namespace {

template <class T>
struct Tile {
  Index index, first, rows;
  T* scratch;     // the thread's own panel, with at least `width` and kLine lines
  T* lines;       // [classes, kLine]
  T* class_sums;  // [2, classes]
};

// What a loss adds to the gradients directly, beside what flows through the distances.
template <class T>
struct DirectGradients {
  const T* discreteness = nullptr;  // [rows], times 1 - 2 z
  const T* mean = nullptr;        // [width]
  T spread = 0;                     // times prototypes - mean
  double radii = 0;
};

template <class T>
class Tiles {
 public:
  static constexpr int W = kLanes<T>;
  const T *const z, *const radii;
  const Index rows, width, classes, count;
  Workspace memory;
  T* const slopes;      // 1 / (width * radius)
  T* const center;      // [width], padded with zeros; subtracted from each row of z as it is read
  T* const prototypes;  // centered

  explicit Tiles(const Head& head)
      : z(static_cast<const T*>(head.z)),
        radii(static_cast<const T*>(head.radii)),
        rows(head.rows),
        width(head.width),
        classes(head.classes),
        count(ceil_div(rows, kLine)),
        slopes(memory.take<T>(classes)),
        center(memory.take<T>(ceil_div(width, W) * W)),
        prototypes(memory.take<T>(classes * width)),
        threads_(head.threads),
        band_(min_index(count, max_index(4, head.keep_bytes / (classes * kLine * sizeof(T))))),
        norms_(memory.take<T>(classes)),
        scratch_(memory.take<T>(threads_ * max_index(width, kLine) * kLine)),
        totals_(memory.take<double>(2 * classes)) {
    const T* const given = static_cast<const T*>(head.prototypes);
    compute_center(given, classes, width, center);
    for_classes([&](Index k) {
      Vec<T> sum{};
      for (Index n = 0; n < width; n += W) {
        const Vec<T> p = load(given + k * width + n, width - n) - load(center + n);
        store(prototypes + k * width + n, p, width - n);
        sum += p * p;
      }
      norms_[k] = sum_lanes<T>(sum);
      if (radii) slopes[k] = 1 / (width * radii[k]);
    });
  }

  // Calls visit(tile) on every tile. With `keep`, what it leaves in the lines is there for `backward` if it fits.
  template <class Visit>
  void forward(bool keep, Visit visit) {
    kept_ = keep && band_ == count;
    class_sums_ = memory.take<T>(count * 2 * classes);
    lines_ = memory.take<T>((kept_ ? count : min_index(threads_, count)) * classes * kLine);
    parallel(count, [&](Index index, int thread) {
      visit(tile(index, thread, kept_ || count <= threads_ ? index : thread));
    });
  }

  bool kept() const { return kept_; }
  T get_norm(Index k) const { return norms_[k]; }

  // Calls visit(first row, row count, the centered z.T) on every tile, and allocates no lines.
  template <class Visit>
  void for_each_packed_tile(Visit visit) const {
    parallel(count, [&](Index index, int thread) {
      const Index first = index * kLine, row_count = min_index(kLine, rows - first);
      T* const packed = scratch_ + thread * max_index(width, kLine) * kLine;
      pack_transposed(z + first * width, width, row_count, width, packed, center);
      visit(first, row_count, packed);
    });
  }

  // Fills the tile's lines with squared distances and calls visit(k, line) on each. The scratch is left holding
  // the centered z.T.
  template <class Visit>
  RCK_INLINE void distances(const Tile<T>& tile, Visit visit) const {
    const Index lanes = tile.rows;
    pack_transposed(z + tile.first * width, width, lanes, width, tile.scratch, center);
    alignas(64) T z_norms[kLine];
    for (Index i = 0; i < lanes; i += W) {
      store(z_norms + i, sum_down(tile.scratch + i, width, [](Vec<T> x, Index) { return x * x; }));
    }
    multiply<T>({prototypes, width, 1}, tile.scratch, tile.lines, classes, width, lanes, false);
    for (Index k = 0; k < classes; ++k) {
      T* const line = tile.lines + k * kLine;
      const T norm = norms_[k];
      for (Index i = 0; i < lanes; i += W) store(line + i, relu(load(z_norms + i) - 2 * load(line + i) + norm));
      visit(k, line);
    }
  }

  void distances(const Tile<T>& tile) const {
    distances(tile, [](Index, T*) {});
  }

  // The [2, classes] sums of every tile's `class_sums`.
  const double* class_totals() {
    const Index size = 2 * classes;
    for (Index k = 0; k < size; ++k) totals_[k] = class_sums_[k];
    for (Index index = 1; index < count; ++index) {
      for (Index k = 0; k < size; ++k) totals_[k] += class_sums_[index * size + k];
    }
    return totals_;
  }

  // weigh(tile, row_sums) fills the tile's lines with the gradient of its distances, and sums that along each row.
  // Its class sums are that gradient, then the gradient of the membership times the distance.
  template <class Weigh>
  void backward(const HeadGradients& out, const DirectGradients<T>& direct, Weigh weigh) {
    if (!class_sums_) class_sums_ = memory.take<T>(count * 2 * classes);
    if (!kept_) lines_ = memory.take<T>(band_ * classes * kLine);
    const Index panels = ceil_div(width, kLine), packed_size = panels * classes * kLine;
    T* const packed = memory.take<T>(out.z ? packed_size : 0);
    if (out.z) {
      parallel(panels, [&](Index panel, int) {
        const Index n = panel * kLine;
        pack(prototypes + n, width, classes, min_index(kLine, width - n), packed + n * classes);
      });
    }

    // The prototypes' gradient is cut by class, and by rows too (each slice with its own sum) if classes are few.
    const Index blocks = ceil_div(classes, 128);
    const Index block_size = ceil_div(ceil_div(classes, blocks), kBlockRows) * kBlockRows;
    Index slices = 1;
    while (slices * blocks < 16 && slices * 4 <= band_) slices *= 2;
    T* const products = memory.take<T>(out.prototypes ? slices * packed_size : 0);

    for (Index start = 0; start < count; start += band_) {
      const Index size = min_index(band_, count - start);
      parallel(size, [&](Index slot, int thread) {
        const Tile<T> part = tile(start + slot, thread, slot);
        alignas(64) T row_sums[kLine] = {};
        weigh(part, row_sums);
        if (out.z) z_gradient(part, row_sums, packed, direct.discreteness, static_cast<T*>(out.z));
      });
      if (!out.prototypes) continue;
      parallel(slices * blocks, [&](Index job, int thread) {
        const Index slice = job / blocks, k = job % blocks * block_size, begin = size * slice / slices;
        for (Index slot = begin; slot < size * (slice + 1) / slices && k < classes; ++slot) {
          const Tile<T> part = tile(start + slot, thread, slot);
          for (Index n = 0; n < width; n += kLine) {
            const Index columns = min_index(kLine, width - n);
            pack(z + part.first * width + n, width, part.rows, columns, part.scratch, center + n);
            multiply<T>({part.lines + k * kLine, kLine, 1}, part.scratch,
                        products + slice * packed_size + n * classes + k * kLine, min_index(block_size, classes - k),
                        part.rows, columns, start > 0 || slot > begin);
          }
        }
      });
    }

    const double* const totals = class_totals();
    if (out.prototypes) {
      for_classes([&](Index k) {
        const T sum = totals[k];
        for (Index n = 0; n < width; n += W) {
          const T* const first = products + (n / kLine * classes + k) * kLine + n % kLine;
          Vec<T> product = load(first);
          for (Index slice = 1; slice < slices; ++slice) product += load(first + slice * packed_size);
          const Vec<T> p = load(prototypes + k * width + n, width - n);
          Vec<T> gradient = 2 * (sum * p - product);
          if (direct.mean) gradient += direct.spread * (p - load(direct.mean + n));
          store(static_cast<T*>(out.prototypes) + k * width + n, gradient, width - n);
        }
      });
    }
    for (Index k = 0; radii && k < classes; ++k) {
      static_cast<T*>(out.radii)[k] = totals[classes + k] * slopes[k] / radii[k] + direct.radii;
    }
  }

 private:
  Tile<T> tile(Index index, int thread, Index slot) const {
    return {index,
            index * kLine,
            min_index(kLine, rows - index * kLine),
            scratch_ + thread * max_index(width, kLine) * kLine,
            lines_ + slot * classes * kLine,
            class_sums_ + index * 2 * classes};
  }

  void z_gradient(const Tile<T>& tile, const T* row_sums, const T* packed, const T* discreteness, T* out) const {
    const Index stride = width;
    for (Index n = 0; n < stride; n += kLine) {
      const Index columns = min_index(kLine, stride - n);
      multiply<T>({tile.lines, 1, kLine}, packed + n * classes, tile.scratch, tile.rows, classes, columns, false);
      for (Index row = 0; row < tile.rows; ++row) {
        const Index start = (tile.first + row) * stride + n;
        const T weight = discreteness ? discreteness[tile.first + row] : 0, factor = 2 * row_sums[row];
        const T *const from = z + start, *const product = tile.scratch + row * kLine;
        RCK_UNROLL for (Index i = 0; i < kLine; i += W) {
          if (i >= columns) break;
          const Vec<T> x = load(from + i, columns - i), direct = weight - 2 * weight * x;
          store(out + start + i, factor * (x - load(center + n + i)) + (direct - 2 * load(product + i)), columns - i);
        }
      }
    }
  }

  // Calls job(index, thread). The team is whole or absent, since OpenMP ends the threads that a smaller one leaves out.
  template <class Job>
  void parallel(Index jobs, Job job) const {
    parallel_for(jobs, threads_, job);
  }

  template <class Job>
  void for_classes(Job job) const {
    const Index parts = classes * width < (1 << 16) ? 1 : threads_;
    parallel(parts, [&](Index part, int) {
      for (Index k = classes * part / parts, end = classes * (part + 1) / parts; k < end; ++k) job(k);
    });
  }

  const int threads_;
  const Index band_;  // how many tiles' lines are held at once
  T *const norms_, *const scratch_;
  double* const totals_;
  T *lines_ = nullptr, *class_sums_ = nullptr;
  bool kept_ = false;
};

}  // namespace
}  // namespace rck::RCK_ISA
