#include "flip.h"

#include <algorithm>

namespace rck {
namespace {

// Scattered bits miss the cache and the TLB, so each byte is asked for well before it is used.
template <typename Action>
void each_byte(Space space, const int64_t* bits, int64_t count, Action act) {
  constexpr int64_t kAhead = 64;
  const Directory directory(space, count);
  uint8_t* pending[kAhead];
  for (int64_t next = 0; next < count + kAhead; ++next) {
    uint8_t*& byte = pending[next % kAhead];
    if (const int64_t due = next - kAhead; due >= 0 && byte) act(due, *byte, bits[due] & 7);
    if (next < count) __builtin_prefetch(byte = space.byte(directory.owner(bits[next]), bits[next]), 1);
  }
}

// Calls work(first, length) on equal parts of [0, count), with as many threads as repay their start.
template <typename Work>
void in_parts(int64_t count, int threads, Work work) {
  const int64_t parts = std::min<int64_t>(threads, count / 16384);
  if (parts < 2) return work(0, count);
#ifdef _OPENMP
#pragma omp parallel for num_threads(parts)
#endif
  for (int64_t part = 0; part < parts; ++part)
    work(count * part / parts, count * (part + 1) / parts - count * part / parts);
}

}  // namespace

void visit_bits(Space space, const int64_t* bits, int64_t count, uint8_t* values) {
  if (values) each_byte(space, bits, count, [=](int64_t i, uint8_t& byte, int position) { values[i] = byte >> position & 1; });
  else each_byte(space, bits, count, [](int64_t, uint8_t& byte, int position) { byte ^= 1 << position; });
}

void toggle_bits(Space space, const int64_t* bits, int64_t count, const uint8_t* only, uint8_t* values, int threads) {
  in_parts(count, threads, [=](int64_t first, int64_t length) {
    // Two threads may hold different bits of one byte.
    each_byte(space, bits + first, length, [=](int64_t i, uint8_t& byte, int position) {
      const uint8_t old = __atomic_load_n(&byte, __ATOMIC_RELAXED) >> position & 1, flips = !only || only[first + i] == old;
      __atomic_fetch_xor(&byte, flips << position, __ATOMIC_RELAXED);
      values[first + i] = old ^ flips;
    });
  });
}

void draw_bits(const Shuffle& shuffle, int64_t* bits, int64_t count, int threads) {
  in_parts(count, threads, [&](int64_t first, int64_t length) { RCK_DISPATCH(draw_part)(shuffle, bits, first, length); });
}

}  // namespace rck
