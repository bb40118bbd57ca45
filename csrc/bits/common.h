// What every header shared by the CPU and the GPU needs.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define RCK_SHARED __host__ __device__ __forceinline__
#else
#define RCK_SHARED inline __attribute__((always_inline))
#endif

namespace rck {

constexpr uint64_t kGolden = 0x9e3779b97f4a7c15;

// The finaliser of SplitMix64: a bijection in which every input bit reaches every output bit.
RCK_SHARED constexpr uint64_t mix(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

// The last of `count` ascending `starts` that is at most `value`. No branch depends on the data.
RCK_SHARED int64_t find_owner(const int64_t* starts, int64_t count, int64_t value) {
  int64_t first = 0;
  while (count > 1) {
    const int64_t half = count / 2;
    first += starts[first + half] <= value ? half : 0;
    count -= half;
  }
  return first;
}

}  // namespace rck
