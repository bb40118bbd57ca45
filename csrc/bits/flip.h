// Bit flips on the CPU (flip.cpp) and the GPU (flip.cu). The caller has checked that every bit is in range.
#pragma once

#include <vector>

#include "isa.h"
#include "permutation.h"
#include "space.h"

namespace rck {

// Finds owners on the CPU. Given many bits, it notes the owner at the start of each of a few thousand equal ranges,
// so that only a range which holds the end of a tensor needs a search.
class Directory {
 public:
  Directory(Space space, int64_t lookups) : space_(space) {
    if (lookups < 4 * kRanges) return;
    while (space.total() >> shift_ >= kRanges) ++shift_;
    for (int64_t range = 0; range <= space.total() >> shift_; ++range) first_.push_back(space.owner(range << shift_));
    first_.push_back(space.count());
  }

  int64_t owner(int64_t bit) const {
    if (first_.empty()) return space_.owner(bit);
    const int64_t* range = &first_[bit >> shift_];
    return range[0] == range[1] ? range[0] : space_.owner(bit);
  }

 private:
  static constexpr int64_t kRanges = 2048;
  Space space_;
  int shift_ = 0;
  std::vector<int64_t> first_;
};

// Flip each bit, or with `only` those that hold that value, and write what they then hold to `values`.
void toggle_bits(Space space, const int64_t* bits, int64_t count, const uint8_t* only, uint8_t* values, int threads);
// Flip the bits, or with `values` only read them.
void visit_bits(Space space, const int64_t* bits, int64_t count, uint8_t* values);
void draw_bits(const Shuffle& shuffle, int64_t* bits, int64_t count, int threads);
RCK_DECLARE(void draw_part(const Shuffle& shuffle, int64_t* bits, int64_t first, int64_t length);)

namespace gpu {
void visit_bits(Space space, const int64_t* bits, int64_t count, uint8_t* values, int device, uintptr_t stream);
void draw_bits(const Shuffle& shuffle, int64_t* bits, int64_t count, int device, uintptr_t stream);
}  // namespace gpu

}  // namespace rck
