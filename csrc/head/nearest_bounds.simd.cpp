// The exact nearest prototype of many rows, at the speed of an int8 product.
//
// With e the norm of a vector's rounding error, Cauchy-Schwarz bounds the error of the int8 product z . p by
// e_z |p| + (|z| + e_z) e_p. That gives a lower bound of each distance, and only the prototypes whose bound does not
// exceed the best distance so far are measured in float32.
#include <atomic>

#include "center.h"
#include "distance.h"
#include "int8/quantize.h"
#include "parallel.h"

namespace rck::RCK_ISA {
namespace {

constexpr Index kMinRows = 256, kMinClasses = 768, kMinWidth = 96, kMaxWidth = 4096;  // where it is faster
constexpr Index kJobRows = 48, kJobClasses = 256;
constexpr float kSlack = 2e-4f;  // of the squared norms; covers the float32 rounding of the bound and of a distance

struct Rounding {
  float scale, square, error;  // of the centred vector: the step, the squared norm and the error's norm
};

class BoundedSearch {
 public:
  explicit BoundedSearch(const Head& head) : head_(head) {
    compute_center(prototypes_, head.classes, head.width, center_);
    Word state = 1;
    for (Index n = 0; n < size_; ++n) {
      state = state * 1664525 + 1013904223;  // pseudo-random signs keep the rotation from concentrating a constant
      signs_[n] = n >= head.width ? 0 : (state >> 31 ? -1 : 1) / std::sqrt(float(kRotationSize));
    }
  }

  // Returns false if a value is not finite.
  bool pack_prototypes() {
    float* const error_ratios = workspace_.take<float>(padded_classes_);
    parallel_for(ceil_div(padded_classes_, kJobClasses), head_.threads, [&](Index job, int) {
      Workspace workspace;
      float* const buffer = workspace.take<float>(2 * size_);
      for (Index k = job * kJobClasses; k < min_index((job + 1) * kJobClasses, padded_classes_); ++k) {
        const Rounding rounding = round_vector(prototypes_ + min_index(k, head_.classes - 1) * head_.width, buffer,
                                               [&](float scale, auto visit) { pack_column(buffer, size_ / kChunkSize, scale, words_, k, visit); });
        scales_[k] = rounding.scale, norms_[k] = std::sqrt(rounding.square);
        squares_[k] = k < head_.classes ? rounding.square * (1 - kSlack) : INFINITY;
        error_ratios[k] = rounding.error == 0 ? 0 : rounding.error / norms_[k];
      }
    });
    for (Index k = 0; k < head_.classes; ++k) {
      if (!std::isfinite(error_ratios[k] + squares_[k])) return false;
      max_error_ratio_ = maximum(max_error_ratio_, error_ratios[k]);
    }
    return true;
  }

  // Returns false if a value is not finite, or if the bounds exclude too few prototypes to repay their cost.
  bool search_rows(const float* z, Index row_count, float* distances, Index* indices) const {
    Workspace workspace;
    RowBlock block(workspace, row_count, size_ / kChunkSize);
    float* const buffer = workspace.take<float>(2 * size_);
    Rounding roundings[kJobRows];
    for (Index row = 0; row < row_count; ++row) {
      roundings[row] = round_vector(z + row * head_.width, buffer, [&](float scale, auto visit) { block.pack_row(buffer, scale, row, visit); });
      if (!std::isfinite(roundings[row].error + roundings[row].square)) return false;
      distances[row] = INFINITY, indices[row] = 0;
    }
    Index budget = row_count * (16 + head_.classes / 24);
    block.multiply(row_count, words_, padded_classes_, [](Index, Index, Index) {}, [&](Index row, Index first, Index count, Word* products) {
      if (budget < 0) return;
      const auto [scale, square, error] = roundings[row];
      const float margin = 2 * (error + (std::sqrt(square) + error) * max_error_ratio_);
      alignas(64) float bounds[kMaxBlockColumns];  // without the row's own squared norm
      const float lowest = write_bounds(products, bounds, first, count, 2 * scale, margin);
      const auto measure_below = [&](auto get_limit) {
        for (Index start = 0; start < count; start += 4 * W) {
          const float* const group = bounds + start;
          const Floats minima = minimum(minimum(load(group), load(group + W)), minimum(load(group + 2 * W), load(group + 3 * W)));
          if (-max_lanes<float>(-minima) > get_limit()) continue;
          for (Index i = start; i < min_index(start + 4 * W, count); ++i) {
            if (bounds[i] > get_limit() || first + i >= head_.classes) continue;
            const float distance = compute_distance(z + row * head_.width, prototypes_ + (first + i) * head_.width, head_.width);
            if (distance < distances[row] || (distance == distances[row] && first + i < indices[row])) {
              distances[row] = distance, indices[row] = first + i;
            }
            bounds[i] = INFINITY, --budget;
          }
        }
      };
      const auto get_best = [&, square = square] { return distances[row] - square * (1 - kSlack); };
      if (lowest > get_best()) return;
      measure_below([=] { return lowest; });  // the likeliest first, since its distance excludes most others
      measure_below(get_best);
    });
    return budget >= 0;
  }

 private:
  static RCK_INLINE Floats minimum(Floats a, Floats b) { return a < b ? a : b; }

  // `buffer` has room for two vectors. pack(scale, visit) stores the rotated one at its start.
  template <class Pack>
  RCK_INLINE Rounding round_vector(const float* vector, float* buffer, Pack pack) const {
    float* const centered = buffer + size_;
    for (Index n = 0; n < head_.width; n += W) store(centered + n, load(vector + n, head_.width - n) - load(center_ + n));
    const float scale = rotate_row(centered, head_.width, 0, signs_, buffer);
    Floats squares = {}, errors = {};
    pack(scale, [&](Index index, Words values) {
      const Floats exact = load(buffer + index), error = exact - to_floats(values) * scale;
      squares += exact * exact, errors += error * error;
    });
    return {scale, sum_lanes<float>(squares), std::sqrt(sum_lanes<float>(errors))};
  }

  // Fills `bounds` up to a multiple of 4 W, and returns their minimum.
  RCK_INLINE float write_bounds(const Word* products, float* bounds, Index first, Index count, float scale, float margin) const {
    const float *const scales = scales_ + first, *const squares = squares_ + first, *const norms = norms_ + first;
    Floats lowest[2] = {splat(INFINITY), splat(INFINITY)};
    for (Index start = 0; start < count; start += 2 * W) {
      RCK_UNROLL for (int half = 0; half < 2; ++half) {
        const Index i = start + half * W;
        const Floats bound = load(squares + i) - load(norms + i) * margin - to_floats(load(products + i)) * load(scales + i) * scale;
        store(bounds + i, bound), lowest[half] = minimum(lowest[half], bound);
      }
    }
    for (Index i = count; i % (4 * W); i += W) store(bounds + i, splat(INFINITY));
    return -max_lanes<float>(-minimum(lowest[0], lowest[1]));
  }

  const Head& head_;
  const float* const prototypes_ = static_cast<const float*>(head_.prototypes);
  const Index size_ = round_up(head_.width, kRotationSize), padded_classes_ = round_up(head_.classes, kOutputAlignment);
  Workspace workspace_;
  float* const center_ = workspace_.take<float>(size_);
  float* const signs_ = workspace_.take<float>(size_);
  Word* const words_ = workspace_.take<Word>(padded_classes_ * size_ / 4);
  float* const scales_ = workspace_.take<float>(padded_classes_);
  float* const squares_ = workspace_.take<float>(padded_classes_);
  float* const norms_ = workspace_.take<float>(padded_classes_);
  float max_error_ratio_ = 0;
};

}  // namespace

// Returns false, with the outputs unspecified, if the float search must run instead.
bool search_with_int8_bounds(const Head& head, float* distances, Index* indices) {
  const bool is_large = head.rows >= kMinRows && head.classes >= kMinClasses && head.width >= kMinWidth;
  if (W < 8 || head.is_double || !is_large || head.width > kMaxWidth) return false;
  BoundedSearch search(head);
  std::atomic<bool> succeeds = search.pack_prototypes();
  parallel_for(ceil_div(head.rows, kJobRows), head.threads, [&](Index job, int) {
    const Index first = job * kJobRows, count = min_index(kJobRows, head.rows - first);
    const float* const z = static_cast<const float*>(head.z) + first * head.width;
    if (succeeds && !search.search_rows(z, count, distances + first, indices + first)) succeeds = false;
  });
  return succeeds;
}

}  // namespace rck::RCK_ISA
