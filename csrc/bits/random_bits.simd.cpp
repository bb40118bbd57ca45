// Random bits, a vector at a time.
#include "flip.h"

namespace rck::RCK_ISA {

void draw_part(const Shuffle& shuffle, int64_t* bits, int64_t first, int64_t length) {
  constexpr int kLanes = 64;
  for (int64_t start = first, end = first + length; start < end; start += kLanes) {
    uint64_t values[kLanes];
    for (int i = 0; i < kLanes; ++i) values[i] = start + i;
    shuffle.permute<kLanes>(values);
    for (int i = 0; i < kLanes && start + i < end; ++i)
      bits[start + i] = values[i] < shuffle.total() ? values[i] : shuffle(values[i]);
  }
}

}  // namespace rck::RCK_ISA
