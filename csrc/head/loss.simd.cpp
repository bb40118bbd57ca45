// The ops that take labels. The criterion needs the whole batch's counts, so the gradient is a second pass.
#include "criterion.h"
#include "tiles.h"

namespace rck::RCK_ISA {
namespace {

template <class T>
class Labeled {
 public:
  static constexpr int W = kLanes<T>;
  Tiles<T> tiles;
  const Index classes;
  double* const totals;  // TP, FP, FN and TN, then the sum of the row terms and their total weight
  T *const by_own, *const by_other;  // the gradient of a class's fired membership, in its own rows and in the rest

  Labeled(const Head& head, const LossOptions& options)
      : tiles(head),
        classes(head.classes),
        totals(tiles.memory.template take<double>(4 * classes + 2)),
        by_own(tiles.memory.template take<T>(classes)),
        by_other(tiles.memory.template take<T>(classes)),
        options_(options),
        sharpness_(options.scale / head.width),
        has_row_terms_(options.contrastive != 0 || options.discreteness != 0 || options.cross_entropy != 0),
        labels_(tiles.memory.template take<Int<T>>(tiles.count * kLine)),
        labeled_(tiles.memory.template take<T>(tiles.count * kLine)),
        weights_(options.class_weights ? tiles.memory.template take<T>(tiles.count * kLine) : labeled_),
        rows_(tiles.memory.template take<Rows>(has_row_terms_ ? tiles.count : 0)) {
    for (Index row = 0; row < tiles.count * kLine; ++row) {
      const Index label = row < head.rows ? head.target[row] : -1;
      const bool known = label >= 0 && label < classes && label != head.ignore_index;
      labels_[row] = known ? label : -1;
      labeled_[row] = known;
      if (options.class_weights) weights_[row] = known ? static_cast<const T*>(options.class_weights)[label] : 0;
    }
  }

  void sum_rows(bool keep) {
    tiles.forward(keep, [&](const Tile<T>& tile) { has_row_terms_ ? count<true>(tile) : count<false>(tile); });
    double *const positives = totals + 2 * classes, &row_terms = totals[4 * classes];
    for (Index k = 0; k < classes; ++k) positives[k] = 0;
    Index labeled = 0;
    double total_weight = 0;
    for (Index row = 0; row < tiles.rows; ++row) {
      if (labels_[row] >= 0) positives[labels_[row]] += 1, ++labeled, total_weight += weights_[row];
    }
    const double* const fired = tiles.class_totals();
    for (Index k = 0; k < classes; ++k) {
      const double fp = fired[classes + k], tp = fired[k] + 0 * fp;  // a NaN in any row reaches all four
      totals[3 * classes + k] = labeled - positives[k] - fp;
      totals[2 * classes + k] = positives[k] - tp;
      totals[classes + k] = fp;
      totals[k] = tp;
    }
    row_terms = 0;
    for (Index index = 0; has_row_terms_ && index < tiles.count; ++index) row_terms += rows_[index].sum;
    totals[4 * classes + 1] = total_weight;
  }

  // `per_row` is the gradient of the sum of the row terms.
  void backward(const HeadGradients& out, double per_row, DirectGradients<T> direct) {
    if (options_.discreteness != 0) {
      T* const weights = tiles.memory.template take<T>(tiles.rows);
      const T weight = per_row * options_.discreteness;
      for (Index row = 0; row < tiles.rows; ++row) weights[row] = weights_[row] * weight;
      direct.discreteness = weights;
    }
    tiles.backward(out, direct, [&](const Tile<T>& tile, T* row_sums) {
      if (!tiles.kept()) tiles.distances(tile);
      options_.cross_entropy != 0 ? weigh<true>(tile, per_row, row_sums) : weigh<false>(tile, per_row, row_sums);
    });
  }

 private:
  // What the row terms of a tile keep for the second pass.
  struct alignas(64) Rows {
    T own[kLine], others[kLine], nearest[kLine];  // distances
    T partition[kLine];                           // the softmax's denominator
    double sum;
  };

  // The tile's class sums become TP and FP.
  template <bool RowTerms>
  void count(const Tile<T>& tile) {
    const Index lanes = tile.rows;
    const Int<T>* const labels = labels_ + tile.first;
    const T* const labeled = labeled_ + tile.first;
    Rows rows;
    for (Index i = 0; i < kLine; ++i) rows.own[i] = rows.others[i] = 0, rows.nearest[i] = INFINITY;
    tiles.distances(tile, [&](Index k, const T* line) {
      const T slope = tiles.slopes[k];
      Vec<T> false_positives{};
      for (Index i = 0; i < lanes; i += W) {
        const Vec<T> distance = load(line + i), other = load(labels + i) == Int<T>(k) ? Vec<T>{} : load(labeled + i);
        false_positives += relu(1 - distance * slope) * other;
        if constexpr (RowTerms) {
          const Vec<T> nearest = load(rows.nearest + i);
          store(rows.nearest + i, distance < nearest ? distance : nearest);
          store(rows.others + i, load(rows.others + i) + distance * other);
        }
      }
      tile.class_sums[k] = 0;
      tile.class_sums[classes + k] = sum_lanes<T>(false_positives);
    });
    for (Index i = 0; i < lanes; ++i) {
      const Index k = labels[i];
      if (k < 0) continue;
      rows.own[i] = tile.lines[k * kLine + i];
      tile.class_sums[k] += relu(1 - rows.own[i] * tiles.slopes[k]);
    }
    if constexpr (RowTerms) {
      sum_row_terms(tile, rows);
      rows_[tile.index] = rows;
    }
  }

  void sum_row_terms(const Tile<T>& tile, Rows& rows) const {
    const T sharpness = sharpness_, smoothing = options_.label_smoothing;
    const T *const labeled = labeled_ + tile.first, *const weights = weights_ + tile.first;
    for (Index i = 0; i < kLine; ++i) rows.partition[i] = options_.cross_entropy == 0;
    for (Index k = 0; options_.cross_entropy != 0 && k < classes; ++k) {
      for (Index i = 0; i < tile.rows; i += W) {
        const Vec<T> logit = (load(rows.nearest + i) - load(tile.lines + k * kLine + i)) * sharpness;
        store(rows.partition + i, load(rows.partition + i) + exp_of_negative<T>(logit));
      }
    }
    Vec<T> sum{};
    alignas(64) T factors[kLine];
    for (Index i = 0; i < kLine; ++i) factors[i] = 1;
    for (Index i = 0; i < tile.rows; i += W) {
      const Vec<T> own = load(rows.own + i), others = load(rows.others + i), nearest = load(rows.nearest + i);
      const Vec<T> gap = (1 - smoothing) * (own - nearest) + smoothing * ((own + others) / T(classes) - nearest);
      const Vec<T> discreteness = sum_down(tile.scratch + i, tiles.width, [&](Vec<T> centered, Index n) {
        const Vec<T> z = centered + tiles.center[n];
        return z * (1 - z);
      });
      sum += load(weights + i) * (T(options_.contrastive) * own / (others + 1) +
                                  T(options_.discreteness) * discreteness + T(options_.cross_entropy) * sharpness * gap);
      store(factors + i, load(labeled + i) > 0 ? load(rows.partition + i) : splat(T(1)));
    }
    rows.sum = sum_lanes<T>(sum) + options_.cross_entropy * sum_logs(factors, weights);
  }

  // The weighted sum of the logs of a tile's partitions.
  double sum_logs(const T* partitions, const T* weights) const {
    if (options_.class_weights) {
      double sum = 0;
      for (Index i = 0; i < kLine; ++i) sum += weights[i] * std::log(partitions[i]);
      return sum;
    }
    // Each partition is from 1 to the number of classes, so a double holds the product of 32: two logs serve a tile.
    double products[8] = {1, 1, 1, 1, 1, 1, 1, 1};
    for (Index i = 0; i < kLine; i += 8) {
      for (int j = 0; j < 8; ++j) products[j] *= partitions[i + j];
    }
    const auto log_of_four = [](const double* x) { return std::log(x[0] * x[1] * x[2] * x[3]); };
    return log_of_four(products) + log_of_four(products + 4);
  }

  template <bool Softmax>
  void weigh(const Tile<T>& tile, double per_row, T* row_sums) const {
    const Index lanes = tile.rows;
    const Int<T>* const labels = labels_ + tile.first;
    const T* const labeled = labeled_ + tile.first;
    const T sharpness = sharpness_, smoothing = options_.label_smoothing;
    const T contrastive = per_row * options_.contrastive, entropy = per_row * options_.cross_entropy * sharpness_;
    // The row terms' gradient: of the distance to the row's own class, of any other, and of a softmax numerator.
    alignas(64) T to_own[kLine] = {}, to_other[kLine] = {}, to_softmax[kLine], nearest[kLine];
    for (Index i = 0; has_row_terms_ && i < lanes; i += W) {
      const Rows& rows = rows_[tile.index];
      const Vec<T> mask = load(weights_ + tile.first + i), inverse = 1 / (load(rows.others + i) + 1);
      const T uniform = entropy * smoothing / classes;
      store(to_own + i, mask * (contrastive * inverse + (entropy * (1 - smoothing) + uniform)));
      store(to_other + i, mask * (uniform - contrastive * load(rows.own + i) * inverse * inverse));
      store(to_softmax + i, mask * entropy / load(rows.partition + i));
      store(nearest + i, load(rows.nearest + i));
    }
    for (Index k = 0; k < classes; ++k) {
      T* const line = tile.lines + k * kLine;
      const T slope = tiles.slopes[k];
      const Vec<T> own_fired = splat(by_own[k]), other_fired = splat(by_other[k]);
      Vec<T> sum{}, moment{};
      for (Index i = 0; i < lanes; i += W) {
        const Vec<T> distance = load(line + i);
        const auto own = load(labels + i) == Int<T>(k);
        const Vec<T> fired = 1 - distance * slope <= 0 ? Vec<T>{} : own ? own_fired : other_fired * load(labeled + i);
        Vec<T> gradient = (own ? load(to_own + i) : load(to_other + i)) - fired * slope;
        if constexpr (Softmax) {
          gradient -= load(to_softmax + i) * exp_of_negative<T>((load(nearest + i) - distance) * sharpness);
        }
        store(line + i, gradient);
        store(row_sums + i, load(row_sums + i) + gradient);
        sum += gradient;
        moment += fired * distance;
      }
      tile.class_sums[k] = sum_lanes<T>(sum);
      tile.class_sums[classes + k] = sum_lanes<T>(moment);
    }
  }

  const LossOptions options_;
  const double sharpness_;
  const bool has_row_terms_;
  Int<T>* const labels_;  // -1 in an ignored or spare row
  T* const labeled_;      // 0 there, else 1
  T* const weights_;      // 0 there, else the weight of the row's class
  Rows* const rows_;
};

// The weighted eq 21-23, whose gradient goes in `direct`. The double sum is 2 K times the squares about the mean.
template <class T>
double separation(Tiles<T>& tiles, double weight, DirectGradients<T>& direct) {
  constexpr int W = kLanes<T>;
  const Index width = tiles.width, classes = tiles.classes, padded = ceil_div(width, W) * W;
  T* const mean = tiles.memory.template take<T>(padded);
  for (Index n = 0; n < padded; ++n) mean[n] = 0;
  double radius = 0, squares = 0;
  for (Index k = 0; k < classes; ++k) {
    const T* const p = tiles.prototypes + k * width;
    for (Index n = 0; n < width; n += W) store(mean + n, load(mean + n) + load(p + n, width - n));
    radius += tiles.radii[k];
  }
  for (Index n = 0; n < padded; ++n) mean[n] /= classes;
  for (Index k = 0; k < classes; ++k) {
    Vec<T> sum{};
    for (Index n = 0; n < width; n += W) {
      const Vec<T> offset = load(tiles.prototypes + k * width + n, width - n) - load(mean + n);
      sum += offset * offset;
    }
    squares += sum_lanes<T>(sum);
  }
  const double per_square = 2.0 * classes / (double(width) * (classes - 1) * (classes - 1));
  const double inverse = 1 / (per_square * squares + 1), value = weight * radius / classes * inverse;
  direct.mean = mean;
  direct.spread = -2 * per_square * value * inverse;
  direct.radii = weight * inverse / classes;
  return value;
}

template <class T>
void loss_of(const Head& head, const LossOptions& options, const Processes& processes, T* value,
             const HeadGradients& out) {
  const bool with_gradients = out.radii;
  const Index classes = head.classes;
  Labeled<T> batch(head, options);
  batch.sum_rows(with_gradients);
  double* const totals = batch.totals;
  if (processes.all_reduce) {
    T* const shared = static_cast<T*>(processes.totals);
    for (Index i = 0; i < 4 * classes + 2; ++i) shared[i] = totals[i];
    processes.all_reduce();
    for (Index i = 0; i < 4 * classes + 2; ++i) totals[i] = shared[i];
  }

  const double per_class = -options.information * processes.size / classes;
  double information = 0;
  for (Index k = 0; k < classes; ++k) {
    const double* const counts = totals + k;
    const Criterion j =
        criterion(counts[0], counts[classes], counts[2 * classes], counts[3 * classes], options.straight_through);
    information += j.value;
    batch.by_own[k] = per_class * (j.gradient[0] - j.gradient[2]);
    batch.by_other[k] = per_class * (j.gradient[1] - j.gradient[3]);
  }
  const double total_weight = totals[4 * classes + 1] == 0 ? 1 : totals[4 * classes + 1];
  double sum = options.information * (1 - information / classes) + totals[4 * classes] / total_weight;
  DirectGradients<T> direct;
  if (classes > 1 && options.separation != 0) sum += separation(batch.tiles, options.separation, direct);
  *value = sum;
  if (with_gradients) batch.backward(out, processes.size / total_weight, direct);
}

template <class T>
void counts_of(const Head& head, T* counts) {
  Labeled<T> batch(head, {});
  batch.sum_rows(false);
  for (Index i = 0; i < 4 * head.classes; ++i) counts[i] = batch.totals[i];
}

template <class T>
void counts_backward(const Head& head, const T* grad, const HeadGradients& out) {
  Labeled<T> batch(head, {});
  for (Index k = 0, classes = head.classes; k < classes; ++k) {
    batch.by_own[k] = grad[k] - grad[2 * classes + k];
    batch.by_other[k] = grad[classes + k] - grad[3 * classes + k];
  }
  batch.backward(out, 0, {});
}

template <class T>
void scale_as(const void* factor, const void* from, void* to, Index count) {
  const T by = *static_cast<const T*>(factor);
  for (Index i = 0; i < count; ++i) static_cast<T*>(to)[i] = by * static_cast<const T*>(from)[i];
}

}  // namespace

void soft_confusion(const Head& head, void* counts) {
  head.is_double ? counts_of(head, static_cast<double*>(counts)) : counts_of(head, static_cast<float*>(counts));
}

void soft_confusion_backward(const Head& head, const void* grad, const HeadGradients& out) {
  head.is_double ? counts_backward(head, static_cast<const double*>(grad), out)
            : counts_backward(head, static_cast<const float*>(grad), out);
}

void loss(const Head& head, const LossOptions& options, const Processes& processes, void* value,
          const HeadGradients& out) {
  head.is_double ? loss_of(head, options, processes, static_cast<double*>(value), out)
            : loss_of(head, options, processes, static_cast<float*>(value), out);
}

void scale(bool is_double, const void* factor, const void* from, void* to, Index count) {
  is_double ? scale_as<double>(factor, from, to, count) : scale_as<float>(factor, from, to, count);
}

}  // namespace rck::RCK_ISA
