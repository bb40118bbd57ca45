// `rckernels.head.definition.compute_center`: a vector near most prototypes, or 0.
#pragma once

#include "kernels.h"
#include "vector.h"

namespace rck::RCK_ISA {
namespace {

// Fills `center` up to a whole number of vectors, with zeros past `width`.
template <class T>
void compute_center(const T* prototypes, Index classes, Index width, T* center) {
  constexpr int W = kLanes<T>, kGroupSize = 8, kSampleCount = 3 * kGroupSize;
  const T* sample[kSampleCount];
  for (int i = 0; i < kSampleCount; ++i) sample[i] = prototypes + i * classes / kSampleCount * width;
  for (Index n = 0; n < width; n += W) {
    Vec<T> sums[3] = {};
    for (int i = 0; i < kGroupSize; ++i) {
      RCK_UNROLL for (int group = 0; group < 3; ++group) sums[group] += load(sample[group * kGroupSize + i] + n, width - n);
    }
    const Vec<T> low = sums[0] < sums[1] ? sums[0] : sums[1], high = sums[0] < sums[1] ? sums[1] : sums[0];
    store(center + n, (sums[2] < low ? low : high < sums[2] ? high : sums[2]) / T(kGroupSize));
  }
  int votes = 0;
  for (const T* prototype : sample) {
    Vec<T> gain{};
    for (Index n = 0; n < width; n += W) gain += load(center + n) * (2 * load(prototype + n, width - n) - load(center + n));
    votes += sum_lanes<T>(gain) > 0;
    if (2 * votes > kSampleCount) return;
  }
  for (Index n = 0; n < width; n += W) store(center + n, Vec<T>{});
}

}  // namespace
}  // namespace rck::RCK_ISA
