// The head's CPU kernels. Every array is contiguous, and holds doubles if `is_double`, else floats.
#pragma once

#include <functional>

#include "isa.h"

namespace rck {

struct Head {
  const void* z;           // [rows, width]
  const void* prototypes;  // [classes, width]
  const void* radii;       // [classes], or null for plain distances
  const Index* target;     // [rows], or null
  Index rows, width, classes, ignore_index;
  bool is_double;
  int threads;
  Index keep_bytes;  // the most memory to spend on distances, past which they are computed twice
};

// Where gradients go. One that is null is not computed, and `radii` is null only if the head has none.
struct HeadGradients {
  void *z, *prototypes, *radii;
};

struct LossOptions {
  double information, contrastive, separation, discreteness, cross_entropy, scale, label_smoothing;
  bool straight_through;
  const void* class_weights;  // [classes], or null
};

// `all_reduce`, if set, replaces the [4 * classes + 2] `totals` by their sums over `size` processes.
struct Processes {
  std::function<void()> all_reduce;
  void* totals;
  int size;
};

RCK_DECLARE(
    void pairwise(const Head& head, bool relu, void* out);
    void pairwise_backward(const Head& head, bool relu, const void* grad, const HeadGradients& out);
    void nearest_prototype(const Head& head, void* distances, Index* indices);
    bool search_with_int8_bounds(const Head& head, float* distances, Index* indices);
    void soft_confusion(const Head& head, void* counts);
    void soft_confusion_backward(const Head& head, const void* grad, const HeadGradients& out);
    void loss(const Head& head, const LossOptions& options, const Processes& processes, void* value,
              const HeadGradients& out);
    void scale(bool is_double, const void* factor, const void* from, void* to, Index count);)

}  // namespace rck
