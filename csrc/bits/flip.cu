#include "flip.h"
#include "launch.h"

namespace rck::gpu {
namespace {

__global__ void visit_kernel(Space space, const int64_t* bits, int64_t count, uint8_t* values) {
  const int64_t i = thread_number();
  if (i >= count) return;
  const int64_t bit = bits[i];
  uint8_t* byte = space.byte(bit);
  if (!byte) return;
  if (values) {
    values[i] = *byte >> (bit & 7) & 1;
  } else {  // Atomic, since two flips may share a byte; the narrowest such XOR takes 32 bits.
    const auto lane = reinterpret_cast<uintptr_t>(byte) % 4;
    atomicXor(reinterpret_cast<unsigned*>(byte - lane), 1u << (8 * lane + (bit & 7)));
  }
}

__global__ void draw_kernel(const __grid_constant__ Shuffle shuffle, int64_t* bits, int64_t count) {
  if (const int64_t i = thread_number(); i < count) bits[i] = shuffle(i);
}

}  // namespace

void visit_bits(Space space, const int64_t* bits, int64_t count, uint8_t* values, int device, uintptr_t stream) {
  launch(visit_kernel, count, 256, device, stream, space, bits, count, values);
}

void draw_bits(const Shuffle& shuffle, int64_t* bits, int64_t count, int device, uintptr_t stream) {
  launch(draw_kernel, count, 256, device, stream, shuffle, bits, count);
}

}  // namespace rck::gpu
