// One squared distance, from the difference, which does not cancel.
#pragma once

#include "vector.h"

namespace rck::RCK_ISA {
namespace {

template <class T>
T compute_distance(const T* z, const T* prototype, Index width) {
  constexpr int W = kLanes<T>;
  Vec<T> sums[2] = {};
  for (Index n = 0; n < width; n += W) {
    const Vec<T> difference = load(z + n, width - n) - load(prototype + n, width - n);
    const Vec<T> sum = sums[0] + difference * difference;
    sums[0] = sums[1], sums[1] = sum;  // two chains hide the latency of an addition
  }
  return sum_lanes<T>(sums[0] + sums[1]);
}

}  // namespace
}  // namespace rck::RCK_ISA
